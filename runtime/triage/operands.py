"""The values that each layer of a small case takes and gives, and what is unusual about them."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from twinfer.runtime.devices.reference import evaluate
from twinfer.runtime.diff.compare import mismatches
from twinfer.runtime.diff.indices import index_limits
from twinfer.runtime.dtypes import DType
from twinfer.runtime.errors import TwinferError
from twinfer.runtime.graph import Node
from twinfer.runtime.ops.elementwise.base import Elementwise
from twinfer.runtime.traits import Trait
from twinfer.runtime.triage.case import ReferenceCase
from twinfer.runtime.triage.trials import Failure


@dataclass(frozen=True)
class LayerValues:
    node: Node
    operands: list[np.ndarray]
    result: np.ndarray
    """This is the reference's first output."""

    @property
    def result_type(self) -> DType:
        return self.node.dtypes[0]

    @cached_property
    def aligned_operands(self) -> list[np.ndarray] | None:
        """Return each operand in the result's shape, or None unless the layer works element by element."""
        op = self.node.op
        if op.type_name in ("Convert", "ConvertLike"):
            return self.operands[:1]
        if not isinstance(op, Elementwise) or getattr(op, "broadcast_axis", None) is not None:
            return None
        try:
            return [np.broadcast_to(operand, self.result.shape) for operand in self.operands]
        except ValueError:  # such as PRelu, which lines its slope up with the channels
            return None

    @cached_property
    def exact_result(self) -> np.ndarray | None:
        """Return the result as computed in f64 and not yet fitted to its type, or None if the op cannot give it."""
        traits = self.node.op.traits
        count = len(self.aligned_operands or ()) or (2 if Trait.PRODUCT in traits else 1)
        if not self.operands or Trait.ALL_DATA in traits:
            count = len(self.operands)
        try:
            with np.errstate(all="ignore"):
                widened = [operand.astype(np.float64) for operand in self.operands[:count]]
                exact = np.asarray(self.node.op.reference(*widened, *self.operands[count:]), np.float64)
        except (TypeError, ValueError, IndexError, TwinferError):  # the op takes no floats
            return None
        return exact if exact.shape == self.result.shape else None

    def find_misfits(self) -> np.ndarray | None:
        """Return where an integer result's exact value is outside its type, or None if that cannot be told."""
        if not self.result_type.is_integer:
            return np.zeros(self.result.shape, bool)
        if self.exact_result is None:
            return None
        low, high = self.result_type.limits
        return ~((self.exact_result > float(low) - 1) & (self.exact_result < float(high) + 1))

    def find_ordinary_elements(self) -> np.ndarray:
        """Return where an elementwise layer meets no NaN, no infinity and no integer overflow."""
        misfits = self.find_misfits()
        ordinary = np.ones(self.result.shape, bool) if misfits is None else ~misfits
        for array in (*(self.aligned_operands or ()), self.result):
            if DType.of(array).is_float:
                ordinary = ordinary & np.isfinite(array.astype(np.float64))
        return ordinary

    def find_index_limits(self) -> np.ndarray:
        """Return the size that each index must stay below. The layer must have the trait INDEXES."""
        table, indices = self.operands[:2]
        limits = index_limits(self.node, table.shape, dict(zip(self.node.inputs, self.operands, strict=True)).get)
        is_tuple = Trait.INDEXES_BY_TUPLES in self.node.op.traits
        return np.array(limits[: indices.shape[-1]] if is_tuple else limits[0])

    def find_bad_indices(self, allow_negative: bool = True) -> np.ndarray:
        indices, limits = self.operands[1].astype(np.float64), self.find_index_limits()
        return (indices >= limits) | (indices < (-limits if allow_negative else 0))

    def find_bad_shifts(self) -> np.ndarray:
        counts = self.operands[1].astype(np.float64)
        return (counts < 0) | (counts >= self.result_type.bits)

    def has_float(self, test: np.ufunc) -> bool:
        """Return whether a test such as `np.isnan` holds anywhere in the float operands or the result."""
        floats = (array for array in (*self.operands, self.result) if DType.of(array).is_float)
        return any(test(array.astype(np.float64)).any() for array in floats)


def find_working_type(node: Node) -> DType:
    """Return the type that a layer works on: its result's if an input has that too, or else its first input's."""
    taken = [value.dtype for value in node.inputs]
    return node.dtypes[0] if not taken or node.dtypes[0] in taken else taken[0]


def list_layer_values(case: ReferenceCase) -> list[LayerValues]:
    values = evaluate(case.graph, case.calls[-1].inputs)
    return [
        LayerValues(node, [values[value] for value in node.inputs], values[node.outputs[0]])
        for node in case.layers
        if node.outputs
    ]


def find_wrong_elements(failure: Failure, node: Node) -> np.ndarray | None:
    """Return where the layer's result is wrong, if it is an output of the case's last call and has its right shape."""
    outputs, last = failure.case.graph.outputs, len(failure.case.calls) - 1
    for mismatch in failure.mismatches:
        if (outputs[mismatch.output].value, mismatch.call) == (node.outputs[0], last):
            return None if mismatch.comparison.disagreement else mismatches(*failure.sides(mismatch), mismatch.bound)
    return None


def list_values_at_fault(failure: Failure) -> list[LayerValues]:
    """Return each layer's values, or only the wrong elements of a layer that works element by element.

    If some of those are finite and fit their type, they alone are kept, since they prove the fault by themselves.
    """
    found = []
    for layer in list_layer_values(failure.case):
        aligned, wrong = layer.aligned_operands, find_wrong_elements(failure, layer.node)
        if aligned and wrong is not None:
            if (ordinary := wrong & layer.find_ordinary_elements()).any():
                wrong = ordinary
            operands = [operand[wrong] for operand in aligned] + layer.operands[len(aligned) :]
            found.append(LayerValues(layer.node, operands, layer.result[wrong]))
        else:
            found.append(layer)
    return found
