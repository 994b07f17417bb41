"""The backend of `torch.compile(backend="twinfer")`, which PyTorch finds by its entry point."""

from __future__ import annotations

import threading
import warnings
from collections import defaultdict
from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from cachetools import LRUCache
from torch.utils import _pytree as pytree

from twinfer._api import Model
from twinfer.runtime.errors import InputError, UnsupportedError
from twinfer.runtime.pytorch.captured import Capture, Numbers, Result, Sharing, Specialisation
from twinfer.runtime.pytorch.elements import to_array, to_tensor
from twinfer.runtime.pytorch.sources import MissingOperatorError

_DEFAULTS = {"device": "CPU", "freeze": False}
_MOST_MODELS = 16


def compile_graph(module: Any, _examples: Any, *, options: Mapping[str, Any] | None = None, mode: Any = None) -> Any:
    """Return a function that translates the graph when it is called. So its errors reach the caller, whatever
    `suppress_errors` says, and Dynamo never runs a graph eagerly in its place."""
    return _Compiled(module, {**_DEFAULTS, **(options or {}), **({"mode": mode} if mode else {})})


class _NoGradient(torch.autograd.Function):
    """Ties a result to the inputs that need gradients, so that asking for those is an error and not a silent None."""

    @staticmethod
    def forward(_context: Any, held: list[torch.Tensor], *_inputs: torch.Tensor) -> torch.Tensor:
        return held[0]

    @staticmethod
    def backward(_context: Any, _gradient: torch.Tensor) -> None:
        raise UnsupportedError('torch.compile(backend="twinfer") is for inference, and computes no gradients')


class _Compiled:
    def __init__(self, module: Any, options: Mapping[str, Any]) -> None:
        self._capture, self._options = Capture(module), options
        examples = self._capture.examples
        self._frozen = [
            n for n, x in enumerate(examples) if options["freeze"] and _is_weight(x, self._capture.placeholders[n])
        ]
        self._floats: Sequence[int] = ()
        self._examples = [
            getattr(node, "meta", {}).get("example_value")
            for node in pytree.tree_leaves(module.graph.output_node().args[0])
        ]
        self._grad_modes = [
            node.args[0] for node in module.graph.find_nodes(op="call_function", target=torch._C._set_grad_enabled)
        ]
        self._models: LRUCache[tuple[Hashable, ...], tuple[Specialisation, Model]] = LRUCache(_MOST_MODELS)
        self._lock = threading.Lock()

    def __call__(self, *arguments: Any) -> Any:
        numbers = self._capture.read_numbers(arguments)
        with self._lock:
            plan, model = self._find(arguments, numbers, {})
            memories, shared = _find_sharing(arguments, plan.writes)
            if shared:
                arguments = (*arguments, *memories)
                plan, model = self._find(arguments, numbers, shared)
        feeds = {name: arguments[n] for name, n in plan.feeds.items()}
        arrays = model({name: to_array(x) if isinstance(x, torch.Tensor) else x for name, x in feeds.items()})
        if model.fallback_layers:
            warnings.warn(
                f"twinfer's reference computed {model.fallback_layers} layers in place of {model.device.id}",
                stacklevel=2,
            )
        with torch.no_grad():
            for n, result in plan.writes.items():
                arguments[n].copy_(to_tensor(arrays[str(result.output)], result.like.dtype))
        roots: dict[str, Any] = {}
        results = []
        for result, example in zip(plan.results, self._examples, strict=True):
            if result.output is not None and result.output not in roots:
                strides = plan.resolve(result.like.stride(), numbers) if _is_viewed(result, plan) else None
                roots[result.output] = _receive(arrays[result.output], result.like, strides, example, arguments)
            x = result.constant if result.argument is None else arguments[result.argument]
            x = x if result.output is None else roots[result.output]
            for view in result.views:
                x = view._replace(call=plan.resolve(view.call, numbers)).take(x)
            results.append(x)
        if self._grad_modes:
            torch.set_grad_enabled(self._grad_modes[-1])
        return pytree.tree_unflatten(results, plan.tree)

    def _find(self, arguments: Sequence[Any], numbers: Numbers, shared: Sharing) -> tuple[Specialisation, Model]:
        weights = [(x.data_ptr(), 0 if x.is_inference() else x._version) for x in (arguments[n] for n in self._frozen)]
        memories = [len(x) for x in arguments[len(self._capture.examples) :]]
        constants = (*weights, *memories, *shared.items(), *(arguments[n].item().hex() for n in self._floats))
        key = (constants, *numbers.values())
        if key not in self._models:
            similar = (
                found for other, found in self._models.items() if other[0] == constants and found[0].suits(numbers)
            )
            try:
                self._models[key] = next(similar, None) or self._build(arguments, shared)
            except MissingOperatorError:
                if self._floats or not self._capture.floats:
                    raise
                self._floats = self._capture.floats  # some operators need to know a float's value
                return self._find(arguments, numbers, shared)
        return self._models[key]

    def _build(self, arguments: Sequence[Any], shared: Sharing) -> tuple[Specialisation, Model]:
        if unknown := sorted(self._options.keys() - _DEFAULTS.keys()):
            raise InputError(f"the twinfer backend has no option {unknown[0]!r}; it has {' and '.join(_DEFAULTS)}")
        plan = Specialisation(self._capture, arguments, [*self._frozen, *self._floats], shared)
        return plan, Model(plan.graph, self._options["device"])


def _is_weight(example: Any, node: Any) -> bool:
    is_static = node.meta.get("tensor_dict", {}).get("_dynamo_static_input_type")
    return isinstance(example, torch.nn.Parameter) or bool(is_static)


def _is_viewed(result: Result, plan: Specialisation) -> bool:
    return any(other.views and other.output == result.output for other in plan.results)


def _find_sharing(arguments: Sequence[Any], written: Collection[int]) -> tuple[list[torch.Tensor], Sharing]:
    """Return, as flat tensors, the memories that several arguments lie in and one of them changes."""
    groups = defaultdict(list)
    for n, x in enumerate(arguments if written else ()):
        if isinstance(x, torch.Tensor) and x.numel():
            groups[x.untyped_storage().data_ptr()].append(n)
    memories: list[torch.Tensor] = []
    shared: dict[int, tuple[int, int]] = {}
    for group in groups.values():
        if len(group) > 1 and any(n in written for n in group):
            first = arguments[group[0]]
            if any(arguments[n].dtype is not first.dtype or arguments[n].is_conj() for n in group):
                raise UnsupportedError("the function changes an argument that another one views as a different type")
            shared |= {n: (len(arguments) + len(memories), arguments[n].storage_offset()) for n in group}
            memories.append(first.detach().as_strided([first.untyped_storage().nbytes() // first.itemsize], [1], 0))
    return memories, shared


def _receive(array: np.ndarray, like: Any, strides: Any, example: Any, arguments: Sequence[Any]) -> Any:
    """Return an output as eager would: as a number, or as a tensor on its device."""
    if not isinstance(like, torch.Tensor):
        return array.item()
    x = to_tensor(array, like.dtype).to(example.device)
    if strides is not None:
        x = torch.empty_strided(x.shape, strides, dtype=x.dtype, device=x.device).copy_(x)
    if not example.requires_grad:
        return x
    return _NoGradient.apply(
        [x], *(each for each in arguments if isinstance(each, torch.Tensor) and each.requires_grad)
    )
