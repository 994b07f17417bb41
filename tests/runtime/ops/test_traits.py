"""The traits that can be seen in an op's results hold on all of its samples."""

import numpy as np
import pytest
from running import run

from twinfer.runtime.boundary import Constant
from twinfer.runtime.dtypes import DType
from twinfer.runtime.ops.registry import definitions
from twinfer.runtime.ops.samples import variants
from twinfer.runtime.traits import Trait


def each_op_with(trait):
    found = [definition for definition in definitions() if trait in definition.traits]
    return pytest.mark.parametrize("definition", found, ids=lambda definition: definition.__name__)


def run_samples(definition, trait):
    """Yield the operands and the first output of each sample that has the trait and gives f32 from f32."""
    for variant in variants(definition):
        if variant.dtype is DType.f32:
            graph, inputs = variant.case()
            node, fed = graph.outputs[0].value.node, iter(inputs)
            operands = [x.node.op.reference() if isinstance(x.node.op, Constant) else next(fed) for x in node.inputs]
            if trait in node.op.traits and operands and operands[0].dtype == node.dtypes[0].numpy == np.float32:
                yield operands, run("REF", graph, inputs).outputs[0]


def is_among(values, pool):
    return np.isin(values.astype(np.float32).view(np.uint32), pool.astype(np.float32).view(np.uint32)).all()


@each_op_with(Trait.SELECTS)
def test_an_op_that_selects_gives_elements_of_its_input(definition):
    assert {is_among(output, operands[0]) for operands, output in run_samples(definition, Trait.SELECTS)} == {True}


@each_op_with(Trait.MOVES_DATA)
def test_an_op_that_moves_data_gives_elements_of_its_inputs_or_zeros(definition):
    pools = (
        (np.concatenate([[0], *map(np.ravel, operands)]), y)
        for operands, y in run_samples(definition, Trait.MOVES_DATA)
    )
    assert {is_among(output, pool) for pool, output in pools} == {True}


@each_op_with(Trait.REARRANGES)
def test_an_op_that_rearranges_gives_each_element_once(definition):
    pairs = (
        (np.sort(operands[0], None), np.sort(output, None))
        for operands, output in run_samples(definition, Trait.REARRANGES)
    )
    assert {np.array_equal(*pair, equal_nan=True) for pair in pairs} == {True}


@each_op_with(Trait.BOUNDED_BY_INPUT)
def test_an_op_that_is_bounded_by_its_input_stays_within_it(definition):
    cases = [
        (operands[0], output)
        for operands, output in run_samples(definition, Trait.BOUNDED_BY_INPUT)
        if np.isfinite(operands[0]).all()
    ]
    assert {np.abs(output).max(initial=0) <= np.abs(x).max(initial=0) for x, output in cases} == {True}
