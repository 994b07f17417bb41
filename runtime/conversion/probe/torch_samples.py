"""PyTorch's own samples of its operators, from the table that its tests use, and a few that the table lacks."""

from __future__ import annotations

import copy
import gc
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch.nn import functional
from torch.testing._internal import common_methods_invocations as table
from torch.testing._internal.opinfo.core import BinaryUfuncInfo, ReductionOpInfo, UnaryUfuncInfo
from torch.utils import _pytree as pytree

from twinfer.runtime.conversion.probe.samples import Sample, WrittenSample
from twinfer.runtime.errors import InputError, ModelError
from twinfer.runtime.pytorch.elements import to_array
from twinfer.runtime.pytorch.programs import export_module

_TYPES = {"f32": torch.float32, "i64": torch.int64, "boolean": torch.bool, "complex64": torch.complex64}
_ENTRIES = {".".join(filter(None, (entry.name, entry.variant_test_name))): entry for entry in table.op_db}
_ANTIALIASED = {f"nn.functional.interpolate.{mode}.antialias": mode for mode in ("bilinear", "bicubic")}
_MOST_CALLS = 6

_Arguments = tuple[tuple[Any, ...], dict[str, Any]]


def list_samples() -> list[Sample]:
    gc.freeze()  # the table is huge, and each export would have the collector walk it
    pairs = [(op, key) for op, entry in _ENTRIES.items() for key in _TYPES if entry.supports_dtype(_TYPES[key], "cpu")]
    return [Sample(f"{op} {key}", op, key) for op, key in [*pairs, *((op, "f32") for op in _ANTIALIASED)]]


def write_sample(sample: Sample, seed: int, path: Path) -> WrittenSample:
    torch.manual_seed(seed)
    function, listed = _list_calls(sample)
    # Some entries seed the generator around each call, which export cannot trace.
    with mock.patch.object(table, "wrapper_set_seed", lambda op, *args, **kwargs: op(*args, **kwargs)):
        count = min(len(listed), _MOST_CALLS)
        spread = [(2 * n + 1) * len(listed) // (2 * count) for n in range(count)]
        calls = tuple(n for n in sample.calls or spread if _is_usable(function, listed[n]))
        if not calls:
            raise InputError("PyTorch has no sample of dense tensors that it runs")
        module = _Calls(function, [listed[n] for n in calls])
        try:
            torch.export.save(export_module(module, module.list_inputs()), path)
        except (ModelError, RuntimeError) as error:
            raise InputError(str(error)) from None
    is_elementwise = isinstance(_ENTRIES.get(sample.op), UnaryUfuncInfo | BinaryUfuncInfo | ReductionOpInfo)
    return WrittenSample([*map(to_array, module.list_inputs())], calls, is_elementwise)


def _list_calls(sample: Sample) -> tuple[Callable[..., Any], list[_Arguments]]:
    if mode := _ANTIALIASED.get(sample.op):
        resize = partial(functional.interpolate, mode=mode, antialias=True)
        return resize, [((torch.rand(1, 2, 12, 16), size), {}) for size in ((5, 7), (20, 21))]
    entry = _ENTRIES[sample.op]
    return entry.op, [((s.input, *s.args), s.kwargs) for s in entry.sample_inputs("cpu", _TYPES[sample.type])]


def _is_usable(function: Callable[..., Any], arguments: _Arguments) -> bool:
    module = _Calls(function, [arguments])
    try:
        outputs = module(*module.list_inputs())
    except (RuntimeError, TypeError, ValueError, IndexError):
        return False
    return bool(outputs) and all(x.layout is torch.strided for x in (*module.list_inputs(), *outputs))


class _Calls(torch.nn.Module):
    """The calls' tensors are its inputs, and the rest is fixed. Complex values enter and leave as pairs."""

    def __init__(self, function: Callable[..., Any], calls: Sequence[_Arguments]) -> None:
        super().__init__()
        self._function = function
        self._leaves, self._tree = pytree.tree_flatten(list(calls), is_leaf=lambda x: isinstance(x, torch.Size))

    def list_inputs(self) -> tuple[torch.Tensor, ...]:
        tensors = (_as_real(x.detach()) for x in self._leaves if isinstance(x, torch.Tensor))
        return tuple(x.contiguous().clone() if x.layout is torch.strided else x for x in tensors)

    def forward(self, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        given = iter(inputs)

        def fill(leaf: Any) -> Any:
            if not isinstance(leaf, torch.Tensor):
                return copy.copy(leaf)
            return torch.view_as_complex(next(given)) if leaf.is_complex() else next(given)

        calls = pytree.tree_unflatten([*map(fill, self._leaves)], self._tree)
        results = pytree.tree_leaves([self._function(*args, **kwargs) for args, kwargs in calls])
        return tuple(_as_real(y) for y in results if isinstance(y, torch.Tensor))


def _as_real(tensor: torch.Tensor) -> torch.Tensor:
    return torch.view_as_real(tensor.resolve_conj() if tensor.is_conj() else tensor) if tensor.is_complex() else tensor
