"""The inputs that tie a language model's calls together: tokens, their mask, their positions and the beam index.

They are known by the names that Optimum's exports give them, as they are to OpenVINO GenAI.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Literal

import numpy as np

from twinfer.runtime.analysis.signature import admits, input_shape
from twinfer.runtime.graph import Extent, Graph, Port
from twinfer.runtime.ops.control.state import ReadValue

Padding = Literal["left", "right"]
"""Padding on the left spares the first token. Under a causal mask the rows before it would attend to nothing, and
healthy devices differ there."""


def pad_mask(mask: np.ndarray, side: Padding) -> np.ndarray:
    """Return the mask with ever more padding in each row. A lone row is half padding."""
    if mask.ndim != 2 or not mask.size:
        return mask
    rows, length = mask.shape
    kept = np.linspace(length, 1, rows).round() if rows > 1 else np.array([(length + 1) // 2])
    is_kept = np.arange(length) < kept[:, None]
    return (is_kept if side == "right" else is_kept[:, ::-1] | (np.arange(length) == 0)).astype(mask.dtype)


class InputRoles:
    """Inputs go by position. In a model without variables, none has a role."""

    def __init__(self, graph: Graph) -> None:
        self._ports = graph.inputs
        own = {n: port for n, port in enumerate(graph.inputs) if graph.sinks and not _is_named(port, "encoder")}
        integers = {n: port for n, port in own.items() if port.value.dtype.is_integer}
        self.beams = [n for n, port in integers.items() if _is_named(port, "beam") and _rank(port) == 1]
        self._positions = [n for n, port in integers.items() if _is_named(port, "position") and _rank(port)]
        self._masks = [n for n, port in own.items() if _is_named(port, "mask") and _rank(port) == 2]
        others = own.keys() - {*self.beams, *self._positions, *self._masks}
        self._data = [n for n in sorted(others) if _rank(own[n]) >= 2]
        self._has_cache = any(isinstance(node.op, ReadValue) and _can_grow(node.op) for node in graph.nodes)

    def begin(self, inputs: Sequence[np.ndarray], given: Collection[int]) -> list[np.ndarray]:
        """Return a first call's inputs, in which the generated positions count up and each beam continues itself."""
        begun = list(inputs)
        for n in (n for n in self._positions if n not in given):
            masks = (inputs[m] for m in self._masks if inputs[m].shape == inputs[n].shape[-2:])
            counts = np.cumsum(next(masks, np.ones(inputs[n].shape[-1])) != 0, -1)
            begun[n] = self._cast(n, np.broadcast_to(np.maximum(counts - 1, 0), inputs[n].shape))
        for n in (n for n in self.beams if n not in given):
            begun[n] = self._cast(n, np.arange(len(inputs[n])))
        return begun

    def find_advancing(self, previous: Sequence[np.ndarray]) -> set[int]:
        """Return the inputs that cannot simply be given again in the next call."""
        return {*self._find_tokens(previous), *self._positions, *self._masks}

    def choose_shapes(self, previous: Sequence[np.ndarray], given: dict[int, np.ndarray]) -> list[tuple[int, ...]]:
        """Return the shapes to draw the next call's inputs in. A model with a cache goes on a token at a time."""
        shapes = [array.shape for array in previous]
        tokens = self._find_tokens(previous)
        batch, length = next((given[n].shape[:2] for n in tokens if n in given), (None, 1 if self._has_cache else None))
        for n in (*tokens, *self.beams):
            wanted = (batch, length, *shapes[n][2:])[: len(shapes[n])]
            sizes = zip(input_shape(self._ports[n]) or (), wanted, shapes[n], strict=True)
            shapes[n] = tuple(new if new is not None and admits(dim, new) else old for dim, new, old in sizes)
        return shapes

    def advance(
        self, previous: Sequence[np.ndarray], drawn: Sequence[np.ndarray], given: Collection[int]
    ) -> list[np.ndarray]:
        """Return the next call's inputs, in which the generated masks and positions go on from the previous call's."""
        inputs = list(drawn)
        for n in (n for n in self.beams if n not in given):
            inputs[n] = self._cast(n, np.arange(len(inputs[n])) % max(len(previous[n]), 1))
        length = next((inputs[n].shape[1] for n in self._find_tokens(previous)), None)

        def follow_beams(n: int) -> np.ndarray:
            if previous[n].ndim < 2 or not self.beams or not previous[n].size:
                return previous[n]
            return previous[n].take(inputs[self.beams[0]], -2, mode="wrap")

        for n in (n for n in self._positions if n not in given and previous[n].size):
            steps = np.arange(1, 1 + (previous[n].shape[-1] if length is None else length))
            inputs[n] = self._cast(n, follow_beams(n)[..., -1:] + steps)
        for n in (n for n in self._masks if n not in given):
            if isinstance((input_shape(self._ports[n]) or ())[1], Extent):
                past = follow_beams(n)
                added = np.ones((len(past), past.shape[1] if length is None else length), past.dtype)
                inputs[n] = np.concatenate([past, added], 1) if self._has_cache and length is not None else added
        return inputs

    def _find_tokens(self, inputs: Sequence[np.ndarray]) -> list[int]:
        """Return the inputs that have an entry for each token, by their names or else by their lengths."""
        named = [n for n in self._data if _is_named(self._ports[n], "_ids") or _is_named(self._ports[n], "embeds")]
        if named or not (self._positions or self._masks):
            return named
        alike = [n for n in self._data if any(inputs[n].shape[1] == inputs[p].shape[-1] for p in self._positions)]
        return alike or self._data[:1]

    def _cast(self, position: int, values: np.ndarray) -> np.ndarray:
        return np.array(self._ports[position].value.dtype.cast(values), order="C")


def _is_named(port: Port, word: str) -> bool:
    return any(word in name.lower() for name in (port.name, *port.aliases))


def _rank(port: Port) -> int:
    return len(input_shape(port) or ())


def _can_grow(read: ReadValue) -> bool:
    """Tell whether a variable has a dynamic dimension besides its batch, as a KV cache has."""
    if read.variable_shape is None:
        return read.variable_type is not None
    return sum(isinstance(dim, Extent) for dim in read.variable_shape[1:]) > 0
