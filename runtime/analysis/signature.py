"""What a model takes and gives, and the checks of a call against that."""

from __future__ import annotations

import reprlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from twinfer.runtime.analysis.shape_inference import infer
from twinfer.runtime.boundary import Parameter
from twinfer.runtime.dtypes import DType
from twinfer.runtime.errors import InputError
from twinfer.runtime.graph import DeclaredShape, Extent, Graph, Port


def shape_text(shape: DeclaredShape) -> str:
    """Return a shape as IR writes it, such as [1,3,?,16..64]."""
    return "[...]" if shape is None else f"[{','.join(map(_format_dim, shape))}]"


def _format_dim(dim: int | Extent) -> str:
    if not isinstance(dim, Extent):
        return str(dim)
    return "?" if dim == Extent() else f"{dim.low}..{'' if dim.high is None else dim.high}"


def input_shape(port: Port) -> DeclaredShape:
    """Return the shape that an input declares, with its bounds."""
    parameter = port.value.node.op
    assert isinstance(parameter, Parameter)
    return parameter.shape


def _find_layout(port: Port) -> str | None:
    parameter = port.value.node.op
    assert isinstance(parameter, Parameter)
    return parameter.layout


def admits(dim: int | Extent, size: int) -> bool:
    if isinstance(dim, Extent):
        return dim.low <= size and (dim.high is None or size <= dim.high)
    return dim == size


@dataclass(frozen=True)
class TensorSpec:
    """A TensorSpec describes one input or output of a model."""

    name: str
    dtype: DType
    shape: DeclaredShape
    aliases: tuple[str, ...] = ()
    layout: str | None = None
    """The layout of an input, such as "[N,C,H,W]", if the model states one."""

    def check_type(self, dtype: DType) -> None:
        if dtype is not self.dtype:
            raise InputError(f"input {self.name!r} has type {dtype}, but the model takes {self.dtype}")

    def check_shape(self, shape: Sequence[int]) -> None:
        if self.shape is None or self.shape == shape:
            return
        if len(shape) != len(self.shape):
            cause = f"its rank is {len(shape)}, not {len(self.shape)}"
        else:
            axis = next((n for n, dim in enumerate(self.shape) if not admits(dim, shape[n])), None)
            if axis is None:
                return
            cause = f"dimension {axis} is {shape[axis]}, not {_format_dim(self.shape[axis])}"
        given, wanted = shape_text(tuple(shape)), shape_text(self.shape)
        raise InputError(f"input {self.name!r} has shape {given}, but the model takes {wanted}: {cause}")

    def check(self, array: np.ndarray) -> None:
        if array.dtype != self.dtype.numpy:
            raise InputError(f"input {self.name!r} has type {array.dtype}, but the model takes {self.dtype}")
        self.check_shape(array.shape)

    def convert(self, values: Any) -> np.ndarray:
        """Convert an array or nested lists to this tensor's type. Floats may round; nothing may wrap or overflow."""
        try:
            given = np.asarray(values, object if self.dtype is DType.string else None)
            if given.dtype == self.dtype.numpy and self.dtype.bits >= 8:
                return given
            if self.dtype is DType.string:
                return _encode_strings(given)
            if self.dtype.is_integer and isinstance(values, list | tuple):
                given = _read_exactly(values, given, self.dtype)
            return self._convert_numbers(given)
        except (TypeError, ValueError, OverflowError) as error:
            raise InputError(f"tensor {self.name!r} cannot be read as {self.dtype}: {error}") from None

    def _convert_numbers(self, given: np.ndarray) -> np.ndarray:
        if given.dtype.kind in "OSUT":
            raise TypeError("it does not hold numbers")
        if given.dtype.kind == "c":
            given = np.stack([given.real, given.imag], axis=-1)
        converted = self.dtype.cast(given)
        lost = np.isfinite(given) & ~np.isfinite(converted) if self.dtype.is_float else converted != given
        if lost.any():
            raise ValueError(f"that type cannot hold {given[lost].flat[0]}")
        return converted


def _read_exactly(values: Sequence[Any], guessed: np.ndarray, dtype: DType) -> np.ndarray:
    """Read a list of integers exactly. NumPy reads one that mixes small integers with those above 2**63 as floats."""
    items = np.asarray(values, object)
    return items.astype(dtype.numpy) if all(isinstance(item, int) for item in items.flat) else guessed


def _encode_strings(given: np.ndarray) -> np.ndarray:
    if not all(isinstance(item, str | bytes) for item in given.flat):
        raise TypeError("it does not hold strings")
    items = [item.encode() if isinstance(item, str) else bytes(item) for item in given.flat]
    return np.array(items, object).reshape(given.shape)


@dataclass(frozen=True)
class Signature:
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    stateful: bool = False

    @staticmethod
    def of(graph: Graph) -> Signature:
        """Return a graph's signature, or raise ModelError if its shapes do not fit together."""
        inferred = infer(graph)
        inputs = (TensorSpec(p.name, p.value.dtype, input_shape(p), p.aliases, _find_layout(p)) for p in graph.inputs)
        outputs = (TensorSpec(p.name, p.value.dtype, inferred.declared(p.value), p.aliases) for p in graph.outputs)
        return Signature(tuple(inputs), tuple(outputs), bool(graph.sinks))

    def input_index(self, name: str) -> int:
        return _find_index(self.inputs, name, "input")

    def output_index(self, name: str) -> int:
        return _find_index(self.outputs, name, "output")

    def convert_inputs(self, tensors: Iterable[tuple[str, Any]]) -> list[tuple[str, np.ndarray]]:
        """Convert named inputs to the model's types, for callers who state none. See `TensorSpec.convert`."""
        return [(name, self.inputs[self.input_index(name)].convert(values)) for name, values in tensors]

    def convert_outputs(self, tensors: Iterable[tuple[str, Any]]) -> list[tuple[str, np.ndarray]]:
        return [(name, self.outputs[self.output_index(name)].convert(values)) for name, values in tensors]

    def given(self, tensors: Iterable[tuple[str, np.ndarray]]) -> dict[int, np.ndarray]:
        """Check named inputs, and return them by their position in the model. Some may be left out."""
        found: dict[int, np.ndarray] = {}
        for name, array in tensors:
            index = self.input_index(name)
            if index in found:
                raise InputError(f"input {self.inputs[index].name!r} is given twice")
            self.inputs[index].check(array)
            found[index] = array
        return found

    def arrange(self, tensors: Iterable[tuple[str, np.ndarray]]) -> list[np.ndarray]:
        """Check named inputs, and return them in the model's order. None may be left out."""
        found = self.given(tensors)
        if len(found) < len(self.inputs):
            missing = [spec for index, spec in enumerate(self.inputs) if index not in found]
            raise InputError(f"missing input {_format_names(missing)}")
        return [found[index] for index in range(len(found))]


def _find_index(specs: Sequence[TensorSpec], name: str, side: str) -> int:
    for index, spec in enumerate(specs):
        if spec.name == name:
            return index
    for index, spec in enumerate(specs):
        if name in spec.aliases:
            return index
    shown = repr(name) if len(name) < 200 else reprlib.repr(name)
    raise InputError(f"the model has no {side} {shown}; its {side}s are {_format_names(specs) or 'none'}")


def _format_names(specs: Sequence[TensorSpec]) -> str:
    return ", ".join(repr(spec.name) for spec in specs[:20]) + (", ..." if len(specs) > 20 else "")
