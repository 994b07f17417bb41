"""What an op's reference and lowering share is held to OpenVINO, as comparing the two could never fault it.

Each row breaks one shared helper. Some sample must agree with OpenVINO before that, and disagree afterwards.
"""

import numpy as np
import pytest
from running import assert_agree, run
from stock_openvino import core

from twinfer.runtime.errors import OperandError, TwinferError
from twinfer.runtime.ir.writer import write_model
from twinfer.runtime.ops.control import loops
from twinfer.runtime.ops.control.conditional import If
from twinfer.runtime.ops.elementwise import activation, arithmetic
from twinfer.runtime.ops.generation import ranges
from twinfer.runtime.ops.linalg.einsum import Einsum
from twinfer.runtime.ops.movement import blocks, slicing
from twinfer.runtime.ops.reduction import normalization, reduce, scans
from twinfer.runtime.ops.samples import variants
from twinfer.runtime.ops.signal import fourier, stft

# The op, the owner of the helper, its name, and a function of the right result and the arguments that spoils it.
MUTATIONS = [
    (arithmetic.Add, arithmetic.Add, "_align_shapes", lambda _, op, shapes: shapes),
    (activation.PRelu, activation, "_align_slope", lambda _, data, slope: slope),
    (reduce.ReduceSum, reduce, "normalise_axes", lambda axes, *_: axes[:1]),
    (normalization.MVN2, normalization.MVN2, "_find_axes", lambda axes, *_: axes[1:]),
    (
        normalization.BatchNormInference,
        normalization.BatchNormInference,
        "_order_inputs",
        lambda x, *_: (x[0], x[2], x[1]),
    ),
    (scans.Histc, scans.Histc, "_widen_range", lambda limits, *_: limits * np.float32(2)),
    (Einsum, Einsum, "_number_labels", lambda labels, *_: (labels[0], labels[1][::-1])),
    (fourier.DFT, fourier.DFT, "find_geometry", lambda found, *_: (found[0], [length + 1 for length in found[1]])),
    (stft.ISTFT, stft.ISTFT, "_count_samples", lambda length, *_: length - 1),
    (slicing.StridedSlice, slicing, "_is_set", lambda is_set, *_: False),
    (blocks.DepthToSpace, blocks.DepthToSpace, "_order_depth", lambda parts, *_: parts[1:] + parts[:1]),
    (ranges.Range, ranges.Range, "_is_whole", lambda is_whole, *_: True),
    (If, If, "_list_possible_branches", lambda _, op, condition: [op.then_branch]),
    (loops.Loop, loops.Loop, "_count_steps", lambda steps, *_: steps and steps - 1),
    (loops.TensorIterator, loops.Span, "list_positions", lambda positions, *_: positions * 0),
]


def agrees(graph, inputs, expected):
    try:
        assert_agree(graph, run("REF", graph, inputs).outputs, expected, 1e-4)
    except (AssertionError, TwinferError, OperandError, ValueError):
        return False
    return True


@pytest.mark.parametrize(("definition", "owner", "name", "spoil"), MUTATIONS, ids=[row[2] for row in MUTATIONS])
def test_openvino_catches_a_fault_in_a_shared_helper(definition, owner, name, spoil, tmp_path):
    right = getattr(owner, name)
    for number, variant in enumerate(variants(definition)):
        if variant.sample.differs or variant.dtype is not (variant.sample.types or definition.types)[0]:
            continue
        graph, inputs = variant.case()
        if not all(array.size for array in inputs):
            continue
        write_model(graph, xml := tmp_path / f"{number}.xml")
        expected = core().compile_model(xml, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})(inputs).to_tuple()
        assert agrees(graph, inputs, expected), variant
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(owner, name, lambda *arguments: spoil(right(*arguments), *arguments))
            if not agrees(graph, inputs, expected):
                return
    pytest.fail("no sample that is compared with OpenVINO depends on this helper")
