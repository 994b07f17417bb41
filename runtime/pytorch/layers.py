"""Makes layers, each named after the source operator that is being translated."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

from twinfer.runtime.boundary import Constant
from twinfer.runtime.dtypes import DType
from twinfer.runtime.graph import Node, Value
from twinfer.runtime.op import Op
from twinfer.runtime.ops.registry import versions_of
from twinfer.runtime.pytorch.sources import MissingOperatorError, Source

_LARGEST_SHARED_BYTES = 256
_VERSIONS = {"Squeeze": 1, "AvgPool": 14}
"""These versions do all that is needed, and more releases of OpenVINO read them than read the newest."""


class Layers:
    """A layer that is asked for twice is made once, and belongs to the operator that asked first."""

    def __init__(self) -> None:
        self.source = Source("program", "input")
        self.sources: dict[str, Source] = {}
        self._made: dict[Hashable, Node] = {}

    def refuse(self, reason: str) -> MissingOperatorError:
        return MissingOperatorError.of(self.source, reason)

    def add(self, op: Op, *inputs: Value, name: str | None = None) -> Node:
        name = name or f"{self.source.prefix}/{op.type_name}_{len(self.sources)}"
        self.sources[name] = self.source
        return Node(name, op, inputs)

    def add_for(self, node: Node, *inputs: Value) -> Node:
        """Make a layer like another, and with its source, but on other inputs."""
        current, self.source = self.source, self.sources[node.name]
        twin, self.source = self.add(node.op, *inputs), current
        return twin

    def make(self, type_name: str, *inputs: Value, version: int = 0, **attributes: Any) -> Node:
        definitions = versions_of(type_name)
        version = version or _VERSIONS.get(type_name) or max(definitions)
        op = definitions[version](version=version, **attributes)
        if (op, inputs) not in self._made:
            self._made[op, inputs] = self.add(op, *inputs)
        return self._made[op, inputs]

    def apply(self, type_name: str, *inputs: Value, **attributes: Any) -> Value:
        return Value(self.make(type_name, *inputs, **attributes))

    def constant(self, values: Any, dtype: DType = DType.i64) -> Value:
        op = Constant.of(values, dtype)
        if op.data.nbytes > _LARGEST_SHARED_BYTES:
            return Value(self.add(op))
        key = (dtype, op.shape, op.data.tobytes())
        if key not in self._made:
            self._made[key] = self.add(op)
        return Value(self._made[key])

    def convert(self, value: Value, dtype: DType) -> Value:
        if value.dtype is dtype:
            return value
        if dtype is DType.boolean:
            return self.apply("NotEqual", value, self.constant(0, value.dtype))
        if value.dtype.is_float and dtype.is_integer and dtype.bits < 32:
            value = self.convert(value, DType.i64)  # PyTorch wraps here, where Convert would saturate
        return self.apply("Convert", value, destination_type=dtype)
