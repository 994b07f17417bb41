"""Translates a graph that Dynamo has captured, for the sizes of one call and all others that take the same path.

The sizes get symbols of their own here, so that nothing which a translation asks of them becomes a guard of Dynamo's.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import sympy
import torch
from torch import Tensor
from torch._dynamo.source import ConstantSource
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv
from torch.utils import _pytree as pytree

from twinfer.runtime.pytorch.aliases import Slot, View
from twinfer.runtime.pytorch.interpreter import Interpreter
from twinfer.runtime.pytorch.sizes import SYMBOLIC, is_fixed
from twinfer.runtime.pytorch.tracer import Tracer

Numbers = Mapping[Any, int]
"""It has the value of each of Dynamo's symbols in one call."""
Sharing = Mapping[int, tuple[int, int]]
"""For the position of an argument, it has that of the memory in which the argument lies, and its offset there."""


class Result(NamedTuple):
    """A Result says how to come by one thing that the graph returns: as a root, and then as views of that."""

    argument: int | None = None
    output: str | None = None
    constant: Any = None
    views: Sequence[View] = ()
    like: Any = None
    """The output is of this fake tensor's type and strides, or is a number if this is one."""


class Capture:
    """A Capture is what Dynamo knows of a graph's arguments."""

    def __init__(self, module: Any) -> None:
        self.module = module
        self.placeholders = module.graph.find_nodes(op="placeholder")
        self.examples = [node.meta["example_value"] for node in self.placeholders]
        self._places: dict[Any, tuple[int, int]] = {}
        self.sizes = set()
        """These symbols are the sizes of tensors, and not just any integers."""
        for position, example in enumerate(self.examples):
            for place, number in enumerate(_list_numbers(example)):
                if not is_fixed(number) and number.node.expr.is_Symbol:
                    self._places.setdefault(number.node.expr, (position, place))
                if isinstance(example, Tensor) and place < example.ndim and not is_fixed(number):
                    self.sizes |= number.node.expr.free_symbols
        self.floats = [
            position
            for position, node in enumerate(self.placeholders)
            if getattr(node.meta.get("grapharg"), "pass_arg_as_tensor", False)
            and all(user.target == "item" for user in node.users)
        ]
        """Dynamo passes a Python float as a tensor, at each of these positions."""

    def read_numbers(self, arguments: Sequence[Any]) -> Numbers:
        return {symbol: _list_numbers(arguments[position])[place] for symbol, (position, place) in self._places.items()}


class Specialisation:
    """A Specialisation is one translation of a capture.

    The arguments at the `fixed` positions are constants. Those in `shared` are views of further, flat arguments.
    """

    def __init__(self, capture: Capture, arguments: Sequence[Any], fixed: Collection[int], shared: Sharing) -> None:
        self._weights = [arguments[n].detach() for n in fixed]  # so that no other tensor gets the address of one
        self._environment, self._numbers = ShapeEnv(), capture.read_numbers(arguments)
        self._twins = {symbol: self._make_twin(symbol, symbol in capture.sizes) for symbol in self._numbers}
        self._sizes = [twin for symbol, twin in self._twins.items() if symbol in capture.sizes and twin.is_Symbol]
        tracer = Tracer(FakeTensorMode(shape_env=self._environment))
        interpreter, aliases = Interpreter(tracer), tracer.builder.aliases
        names = [node.name for node in capture.placeholders]
        names += [f"memory {n}" for n in range(len(names), len(arguments))]
        floats = {n: np.float64(arguments[n].item()) for n in capture.floats if n in fixed}
        with tracer.tracing():
            traced: list[Any] = []
            memories = {
                n: interpreter.add_input(names[n], arguments[n]) for n in range(len(capture.examples), len(names))
            }
            for n, (name, example) in enumerate(zip(names, capture.examples, strict=False)):
                if n in shared:
                    like = self._mirror_tensor(tracer, example)
                    traced.append(memories[shared[n][0]].as_strided(like.shape, like.stride(), shared[n][1]))
                elif n in fixed:
                    traced.append(floats[n] if n in floats else tracer.adopt(arguments[n]))
                elif isinstance(example, Tensor):
                    traced.append(interpreter.add_input(name, self._mirror_tensor(tracer, example)))
                else:
                    traced.append(self._mirror(example) if isinstance(example, torch.SymInt) else arguments[n])
            for name, number in zip(names, traced, strict=False):
                if not tracer.builder.sizes.knows(number):
                    interpreter.add_input(name, number)
            roots = {aliases[x]: n for n, x in [*enumerate(traced), *memories.items()] if isinstance(x, Tensor)}
            returned, self.tree = pytree.tree_flatten(interpreter.call(capture.module, *traced))
            self._outputs: dict[str, Any] = {}
            slots = [aliases[x] for x in returned if isinstance(x, Tensor)]
            self.results = [
                self._plan(x, aliases[x] if isinstance(x, Tensor) else None, slots, roots) for x in returned
            ]
            self.writes = {
                n: self._add_output(slot.tensor) for slot, n in roots.items() if slot.version and not slot.view
            }
            """The graph changes the arguments at these positions."""
            self.graph = interpreter.finish(self._outputs, "captured").graph
        self.feeds = {port.name: names.index(port.name) for port in self.graph.inputs}

    def suits(self, numbers: Numbers) -> bool:
        values = self._assign(numbers)
        return (
            all(twin.is_Symbol or twin == numbers[symbol] for symbol, twin in self._twins.items())
            and all(values[twin] >= 2 for twin in self._sizes)
            and all(guard.expr.xreplace(values) for guard in self._environment.guards)
        )

    def resolve(self, tree: Any, numbers: Numbers) -> Any:
        """Replace the symbolic numbers in some arguments by those of a call."""
        return pytree.tree_map_only(torch.SymInt, lambda n: int(n.node.expr.xreplace(self._assign(numbers))), tree)

    def _assign(self, numbers: Numbers) -> dict[Any, Any]:
        return {twin: sympy.Integer(numbers[symbol]) for symbol, twin in self._twins.items() if twin.is_Symbol}

    def _make_twin(self, symbol: Any, is_size: bool) -> Any:
        create = self._environment.create_symbol if is_size else self._environment.create_unspecified_symbol
        return create(self._numbers[symbol], ConstantSource(str(symbol)), DimDynamic.DYNAMIC)

    def _mirror(self, number: Any) -> Any:
        if not isinstance(number, torch.SymInt):
            return number
        expression = number.node.expr
        hint = int(expression.xreplace({symbol: sympy.Integer(n) for symbol, n in self._numbers.items()}))
        return self._environment.create_symintnode(expression.xreplace(self._twins), hint=hint)

    def _mirror_tensor(self, tracer: Tracer, example: Tensor) -> Tensor:
        shape, strides, offset = pytree.tree_map(
            self._mirror, ([*example.shape], example.stride(), example.storage_offset())
        )
        extent = offset + 1 + sum(size * stride for size, stride in zip(shape, strides, strict=True))
        with tracer.builder.paused():
            return torch.empty(extent, dtype=example.dtype).as_strided(shape, strides, offset)

    def _add_output(self, x: Any) -> Result:
        name = next((name for name, other in self._outputs.items() if other is x), f"output {len(self._outputs)}")
        self._outputs[name] = x
        return Result(output=name, like=x)

    def _plan(self, x: Any, slot: Slot | None, returned: Sequence[Slot], arguments: Mapping[Slot, int]) -> Result:
        """Keep a result a view if it shares memory with an argument or another result, which later code may change."""
        if slot is None:
            return self._add_output(x) if isinstance(x, SYMBOLIC) else Result(constant=x)
        views: list[View] = []
        while slot.view and slot not in arguments:
            views.insert(0, slot.view)
            slot = slot.view.parent
        is_relative = all(view.operator.overloadpacket is not torch.ops.aten.as_strided for view in views)
        numbers = [n for view in views for n in pytree.tree_leaves(view.call) if isinstance(n, torch.SymInt)]
        if is_relative and all(
            n.node.expr.free_symbols <= set(self._twins.values())
            for n in [*numbers, *slot.tensor.stride()]
            if not is_fixed(n)
        ):
            if slot in arguments:
                return Result(argument=arguments[slot], views=views)
            if views and sum(other.root is slot for other in returned) > 1:
                return self._add_output(slot.tensor)._replace(views=views)
        return self._add_output(x)


def _list_numbers(argument: Any) -> Sequence[Any]:
    if isinstance(argument, Tensor):
        return (*argument.shape, *argument.stride(), argument.storage_offset())
    return [argument] if isinstance(argument, int | torch.SymInt) else []
