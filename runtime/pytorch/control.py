"""If and Loop layers, whose bodies are traced in place and then cut out."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from twinfer.runtime.boundary import Constant, Parameter
from twinfer.runtime.graph import Extent, Node, Value, ancestry
from twinfer.runtime.ops.control.bodies import body_of
from twinfer.runtime.ops.control.conditional import Branch, If
from twinfer.runtime.ops.control.loops import BodyInput, BodyOutput, Loop
from twinfer.runtime.pytorch.builder import Builder
from twinfer.runtime.pytorch.sizes import get_fixed, is_same, make_size


def branch(
    b: Builder, test: Any, if_true: Callable[[], Sequence[Tensor]], if_false: Callable[[], Sequence[Tensor]]
) -> list[Tensor]:
    """Return the results of one of two functions, chosen in each call."""
    operands, branches, results = [b.read(test, torch.bool)], [], []
    start = len(b.layers.sources)
    for function in (if_true, if_false):
        results.append(function())
        captured, outputs = _cut_out(b, start, [b.pack(x) for x in results[-1]], [])
        positions = tuple(range(len(operands), len(operands) + len(captured)))
        branches.append(Branch(body_of(list(captured.values()), outputs), positions, tuple(range(len(outputs)))))
        operands.extend(captured)
    node = b.layers.add(If(then_branch=branches[0], else_branch=branches[1]), *operands)

    def merge(value: Value, x: Tensor, y: Tensor) -> Tensor:
        sizes = zip(x.shape, y.shape, strict=True)
        return _wrap(b, value, x, [m if is_same(m, n) else make_size(x) for m, n in sizes])

    return list(map(merge, node.outputs, *results))


def loop(
    b: Builder, test: Callable[..., Tensor], step: Callable[..., Sequence[Tensor]], first: Sequence[Tensor]
) -> list[Tensor]:
    """Apply `step` to tensors, which keep their shapes and types, for as long as `test` of them holds."""
    operands = [b.read(-1), b.read(test(*first), torch.bool), *map(b.pack, first)]
    start = len(b.layers.sources)
    carried = [
        _declare(b, value, [*x.shape, 2] if x.is_complex() else x.shape)
        for x, value in zip(first, operands[2:], strict=True)
    ]
    after = step(*(_wrap(b, value, x, x.shape) for value, x in zip(carried, first, strict=True)))
    captured, outputs = _cut_out(b, start, [*map(b.pack, after), b.read(test(*after), torch.bool)], carried)
    count = len(carried)
    op = Loop(
        body=body_of([*carried, *captured.values()], outputs),
        inputs=tuple(BodyInput(2 + n, carried=n if n < count else None) for n in range(count + len(captured))),
        outputs=tuple(map(BodyOutput, range(count))),
        condition=count,
    )
    node = b.layers.add(op, *operands, *captured)
    return [_wrap(b, value, x, x.shape) for value, x in zip(node.outputs, first, strict=True)]


def _cut_out(
    b: Builder, start: int, outputs: Sequence[Value], inputs: Sequence[Value]
) -> tuple[dict[Value, Value], list[Value]]:
    """Copy the layers made since `start`. Return the parameter that stands for each older value, and the outputs."""
    inner = set(islice(b.layers.sources, start, None))
    captured: dict[Value, Value] = {}
    copies: dict[Node, Node] = {value.node: value.node for value in inputs}

    def find(value: Value) -> Value:
        if value.node in copies:
            return Value(copies[value.node], value.port)
        if isinstance(value.node.op, Constant):
            return value
        if value not in captured:
            captured[value] = _declare(b, value, None)
        return captured[value]

    for node in ancestry(value.node for value in outputs):
        if node.name in inner and node not in copies:
            copies[node] = replace(node, inputs=tuple(map(find, node.inputs)))
    return captured, [find(value) for value in outputs]


def _declare(b: Builder, value: Value, shape: Sequence[Any] | None) -> Value:
    sizes = None if shape is None else tuple(Extent() if get_fixed(n) is None else get_fixed(n) for n in shape)
    return Value(b.layers.add(Parameter(element_type=value.dtype, shape=sizes)))


def _wrap(b: Builder, value: Value, like: Tensor, shape: Sequence[Any]) -> Tensor:
    return b.wrap(b.unpack(value, like.ndim) if like.is_complex() else value, shape, like.dtype)
