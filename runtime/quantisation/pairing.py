"""Pairs the layers of a quantised model with those of its float original.

Names alone will not do: a quantiser adds layers, and two exports of one model number their unnamed layers differently,
so that `Multiply_51` may be another layer in each.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Mapping
from typing import Literal, NamedTuple

from twinfer.runtime.graph import Node, Value
from twinfer.runtime.quantisation.traces import ModelTrace, measure_error

_NUMBERED = re.compile(r"[A-Za-z]+_\d+")
_ALIKE = 0.5
"""A numbered name is believed, without the structure to bear it out, only if the values are this close."""


class Pair(NamedTuple):
    original: Node
    by: Literal["name", "structure"]


def pair_layers(original: ModelTrace, quantised: ModelTrace, inputs: Mapping[Value, Value]) -> dict[Node, Pair]:
    """Return the counterpart of each layer of the quantised model that has one. `inputs` pairs the models' inputs."""
    return _Pairing(original, quantised, inputs).run()


class _Pairing:
    def __init__(self, original: ModelTrace, quantised: ModelTrace, inputs: Mapping[Value, Value]) -> None:
        self._original, self._quantised = original, quantised
        self._origins = dict(inputs)
        """This maps a tensor of the quantised model to the float tensor that it is, or is made from alone."""
        self._free = set(original.layers)
        self._by_name: dict[str, list[Node]] = defaultdict(list)
        for node in original.layers:
            self._by_name[node.name].append(node)
        self._reserved = {node.name for node in quantised.layers if not _NUMBERED.fullmatch(node.name)}

    def run(self) -> dict[Node, Pair]:
        pairs, layers = {}, set(self._quantised.layers)
        for node in self._quantised.graph.nodes:
            if node in layers and (found := self._find(node)):
                pairs[node] = Pair(found, "name" if found.name == node.name else "structure")
                self._free.remove(found)
                self._origins.update(zip(node.outputs, found.outputs, strict=True))
            elif len(fed := self._quantised.list_activations(node)) == 1 and fed[0] in self._origins:
                self._origins[node.outputs[0]] = self._origins[fed[0]]
        return pairs

    def _find(self, node: Node) -> Node | None:
        named = [other for other in self._by_name[node.name] if self._fits(node, other)]
        if len(named) == 1 and not _NUMBERED.fullmatch(node.name):
            return named[0]
        candidates = self._list_neighbours(node) or [other for other in named if self._measure(node, other) < _ALIKE]
        if len(candidates) > 1:  # such as the three projections of an attention
            return min(candidates, key=lambda other: self._measure(node, other))
        return next(iter(candidates), None)

    def _list_neighbours(self, node: Node) -> list[Node]:
        """Return the float layers of this type and shape that read the same tensors."""
        origins = [self._origins.get(value) for value in self._quantised.list_activations(node)]
        if not origins or origins[0] is None:
            return []
        return [
            other
            for other in self._original.users[origins[0]]
            if self._fits(node, other)
            and set(self._original.list_activations(other)) == set(origins)
            and (other.name == node.name or other.name not in self._reserved)
        ]

    def _fits(self, node: Node, other: Node) -> bool:
        if other not in self._free or node.op.type_name != other.op.type_name:
            return False
        ours = [(self._quantised.values[value].shape, value.dtype.is_float) for value in node.outputs]
        return ours == [(self._original.values[value].shape, value.dtype.is_float) for value in other.outputs]

    def _measure(self, node: Node, other: Node) -> float:
        return measure_error(self._quantised.values[Value(node)], self._original.values[Value(other)])
