"""Recurrent layers, which stay whole so that their sequences may have any length."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from twinfer.runtime.pytorch.builder import Builder
from twinfer.runtime.pytorch.registry import translates

_GATES = {"LSTMSequence": (1, 0, 2, 3), "GRUSequence": (1, 0, 2), "RNNSequence": (0,)}
"""For each of a layer's gates, this has PyTorch's number of it."""


def _arrange_weights(layer: str, weights: Sequence[Tensor]) -> list[Tensor]:
    """Return the input weights, the recurrent weights and the biases of one direction, as IR has them."""
    order = _GATES[layer]
    given = weights if len(weights) == 4 else [*weights, *[weights[0].new_zeros(weights[0].shape[0])] * 2]
    inner, outer, first, second = ([x.chunk(len(order))[gate] for gate in order] for x in given)
    biases = list(map(torch.add, first, second))
    if layer == "GRUSequence":  # its reset gate acts between the two biases of the last gate
        biases[2:] = first[2], second[2]
    return [torch.cat(parts) for parts in (inner, outer, biases)]


def _recur(
    layer: str,
    attributes: dict[str, Any],
    b: Builder,
    out: Any,
    x: Tensor,
    first: Tensor | Sequence[Tensor],
    weights: Sequence[Tensor],
    has_biases: bool,
    depth: int,
    dropout: float,
    is_training: bool,
    is_bidirectional: bool,
    is_batch_first: bool,
) -> Any:
    directions, count = 1 + is_bidirectional, 4 if has_biases else 2
    if (dropout and is_training) or len(weights) != depth * directions * count:  # the latter has projections
        return NotImplemented
    states = [first] if isinstance(first, Tensor) else first
    x, width = x if is_batch_first else x.transpose(0, 1), int(states[0].shape[-1])
    batch, length = x.shape[:2]
    lengths, lasts = torch.full([batch], length, dtype=torch.int64), []
    how = {"hidden_size": width, "direction": "bidirectional" if is_bidirectional else "forward", **attributes}
    for start in range(0, depth * directions, directions):
        own = [_arrange_weights(layer, weights[n * count : (n + 1) * count]) for n in range(start, start + directions)]
        starts = [state[start : start + directions].transpose(0, 1) for state in states]
        y, *ends = b.outputs(layer, x, *starts, lengths, *map(torch.stack, zip(*own, strict=True)), **how)
        x = b.wrap(y, [batch, directions, length, width], x.dtype).transpose(1, 2).flatten(2)
        lasts.append([b.wrap(end, [batch, directions, width], x.dtype).transpose(0, 1) for end in ends])
    return x if is_batch_first else x.transpose(0, 1), *map(torch.cat, zip(*lasts, strict=True))


translates("lstm.input")(partial(_recur, "LSTMSequence", {}))
translates("gru.input")(partial(_recur, "GRUSequence", {"linear_before_reset": True}))
translates("rnn_tanh.input")(partial(_recur, "RNNSequence", {}))
translates("rnn_relu.input")(partial(_recur, "RNNSequence", {"activations": ("relu",)}))
