"""Runs the nodes of an FX graph under the tracer, and makes the ports of the resulting graph."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import sympy
import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from twinfer.runtime.boundary import Parameter
from twinfer.runtime.dtypes import DType
from twinfer.runtime.errors import UnsupportedError
from twinfer.runtime.graph import Extent, Graph, Node, Port, Value
from twinfer.runtime.pytorch import control
from twinfer.runtime.pytorch.elements import get_element_type
from twinfer.runtime.pytorch.sizes import get_fixed, is_fixed
from twinfer.runtime.pytorch.sources import MissingOperatorError, Source
from twinfer.runtime.pytorch.tracer import Tracer


@dataclass(frozen=True)
class Translation:
    graph: Graph
    sources: Mapping[str, Source]
    """This gives the source of each layer, by the layer's name."""


class Interpreter:
    """All of its methods are for use while the tracer traces."""

    def __init__(self, tracer: Tracer) -> None:
        self._tracer, self._builder = tracer, tracer.builder
        self._inputs: list[Port] = []

    def add_input(self, name: str, example: Any) -> Any:
        """Add an input for a fake tensor or a symbolic number, and return what stands for it."""
        b = self._builder
        b.layers.source = Source(name, "input")
        if isinstance(example, Tensor):
            if example.layout is not torch.strided:
                raise b.refuse("IR has no sparse tensors")
            dtype = get_element_type(example.dtype)
            shape = (*map(_declare_size, example.shape), *[2] * example.is_complex())
        else:
            dtype, shape = _get_number_type(example), ()
        value = Value(b.layers.add(Parameter(element_type=dtype, shape=shape), name=name))
        self._inputs.append(Port(name, value))
        if isinstance(example, Tensor):
            return self._tracer.enter(value, example)
        b.sizes.learn(example, lambda: value)
        return example

    def run(self, module: Any, nodes: Iterable[Any], values: dict[Any, Any]) -> None:
        """Add the result of each node to `values`, which holds what the nodes read from outside."""
        layers = self._builder.layers
        for node in nodes:
            if node.op in ("placeholder", "output"):
                continue
            layers.source = source = Source.of(node)
            args, kwargs = torch.fx.map_arg((node.args, node.kwargs), values.__getitem__)
            try:
                values[node] = self._run_node(module, node, args, kwargs)
            except GuardOnDataDependentSymNode:
                raise layers.refuse("its translation needs a size that depends on the data") from None
            except MissingOperatorError:
                raise
            except UnsupportedError as error:
                raise layers.refuse(str(error)) from None
            except Exception as error:
                layers.source = source
                raise layers.refuse(f"{type(error).__name__}: {str(error).strip()}") from error

    def call(self, module: Any, *args: Any) -> Any:
        """Run a whole graph module."""
        source = self._builder.layers.source
        values = dict(zip(module.graph.find_nodes(op="placeholder"), args, strict=True))
        self.run(module, module.graph.nodes, values)
        self._builder.layers.source = source
        return torch.fx.map_arg(module.graph.output_node().args[0], values.__getitem__)

    def finish(self, outputs: Mapping[str, Any], name: str, sinks: Sequence[Node] = ()) -> Translation:
        """Return the graph that gives these tensors and numbers."""
        b, ports = self._builder, []
        taken = {port.value for port in self._inputs}
        for output, x in outputs.items():
            b.layers.source = Source(output, "output")
            value = b.pack(x) if isinstance(x, Tensor) else b.sizes.compute(x, _get_number_type(x))
            if value in taken:  # a value has one set of names in a file
                copy = b.layers.make("Convert", value, destination_type=value.dtype).op
                value = Value(b.layers.add(copy, value))
            taken.add(value)
            ports.append(Port(output, value))
        return Translation(Graph(tuple(self._inputs), tuple(ports), tuple(sinks), name), b.layers.sources)

    def _run_node(self, module: Any, node: Any, args: Any, kwargs: Any) -> Any:
        if node.op == "get_attr":
            found = operator.attrgetter(node.target)(module)
            return self._tracer.adopt(found) if isinstance(found, Tensor) else found
        if node.op == "call_method":
            return getattr(args[0], node.target)(*args[1:], **kwargs)
        if node.op == "call_module":
            return module.get_submodule(node.target)(*args, **kwargs)
        if isinstance(node.target, torch._ops.HigherOrderOperator):
            return self._run_higher_order(node.target.name(), args)
        return node.target(*args, **kwargs)

    def _run_higher_order(self, name: str, args: Sequence[Any]) -> Any:
        b = self._builder
        match name, args:
            case ("wrap_with_set_grad_enabled", [_, body, *operands]) | (
                "wrap" | "tag_activation_checkpoint",
                [body, *operands],
            ):
                return self.call(body, *operands)
            case "wrap_with_autocast", [device, dtype, enabled, _, body, *operands]:
                with torch.autocast(device, dtype, enabled, cache_enabled=False):
                    return self.call(body, *operands)
            case "autograd_function_apply", [forward, _, *operands]:
                return self.call(forward, *operands)[0]
            case "cond", [test, if_true, if_false, operands]:
                if not isinstance(test, Tensor) and is_fixed(test):
                    return self.call(if_true if get_fixed(test) else if_false, *operands)
                return control.branch(b, test, *(partial(self.call, body, *operands) for body in (if_true, if_false)))
            case "while_loop", [test, step, first, rest] if all(isinstance(x, Tensor) for x in first):
                return control.loop(
                    b, lambda *xs: self.call(test, *xs, *rest), lambda *xs: self.call(step, *xs, *rest), first
                )
        raise b.refuse(f"twinfer has no translation of the higher-order operator {name}")


def _declare_size(size: Any) -> int | Extent:
    if is_fixed(size):
        return int(get_fixed(size))
    bounds = size.node.shape_env.bound_sympy(size.node.expr)
    # PyTorch reasons as if every size were 2 or more, but its programs take 0 and 1 too.
    ranges = size.node.shape_env.var_to_range
    least = size.node.expr.xreplace({s: sympy.S.Zero for s in size.node.expr.free_symbols if ranges[s].lower <= 2})
    low = max(int(size.node.shape_env.bound_sympy(least).lower), 0)
    return Extent(low, int(bounds.upper) if bounds.upper < 2**31 else None)


def _get_number_type(number: Any) -> DType:
    if isinstance(number, bool | torch.SymBool):
        return DType.boolean
    return DType.f64 if isinstance(number, float | torch.SymFloat) else DType.i64
