"""Operators that write to a tensor, and how a write to a view reaches the tensor that it views."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from twinfer.runtime.pytorch.aliases import View
from twinfer.runtime.pytorch.builder import Builder
from twinfer.runtime.pytorch.registry import get_names
from twinfer.runtime.pytorch.sizes import is_same

aten = torch.ops.aten

_INVERSES: dict[str, Callable[..., Tensor]] = {
    "slice": aten.slice_scatter,
    "select": aten.select_scatter,
    "view_as_real": lambda parent, new: torch.complex(*new.unbind(-1)),
    "view_as_complex": lambda parent, new: torch.view_as_real(new),
    "real": lambda parent, new: torch.complex(new, parent.imag),
    "imag": lambda parent, new: torch.complex(parent.real, new),
    "_conj": lambda parent, new: new.conj(),
    "_neg_view": lambda parent, new: -new,
    **dict.fromkeys(
        ("view", "squeeze", "unsqueeze", "alias", "detach", "lift_fresh"),
        lambda parent, new, *_: new.reshape(parent.shape),
    ),
}


def mutate(b: Builder, operator: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Run an operator that works in place or has `out` arguments through its functional twin, or decline."""
    schema, name = operator._schema, operator.overloadpacket.__name__
    if outs := [argument.name for argument in schema.arguments if argument.is_out]:
        targets = [kwargs[out] for out in outs]
        given = {key: value for key, value in kwargs.items() if key not in outs}
        results = operator.overloadpacket(*args, **given)
        for target, result in zip(targets, [results] if len(outs) == 1 else results, strict=True):
            _store(b, target, result)
        return targets[0] if len(targets) == 1 else tuple(targets)
    twin_name = f"__{name[3:]}" if name.startswith("__i") else name.removesuffix("_")
    twin = getattr(getattr(torch.ops, operator.namespace), twin_name, None)
    if twin_name == name or twin is None or torch.Tag.nondeterministic_seeded in operator.tags:
        return NotImplemented
    target, *rest = args
    if torch.Tag.inplace_view in operator.tags:
        with b.paused():
            old = aten.alias(target)
        b.aliases.move(target, old)
        _replace(b, target, twin(old, *rest, **kwargs))
    elif isinstance(target, Tensor):
        _store(b, target, twin(*args, **kwargs))
    else:
        for each, result in zip(target, twin(*args, **kwargs), strict=True):
            _store(b, each, result)
    return target if schema.returns else None


def _store(b: Builder, target: Tensor, result: Tensor) -> None:
    if result.ndim != target.ndim or (is_same(target.numel(), 0) and not is_same(result.numel(), 0)):
        _replace(b, target, result.to(target.dtype, copy=True))
    else:
        slot, contents = b.aliases[target], result.to(target.dtype)
        while view := slot.view:
            slot, contents = view.parent, _put(b, view, contents)
        b.aliases.write(slot.tensor, contents)
    # A fake tensor remembers what it was made from, and what `item` and `nonzero` gave.
    target.constant = b.aliases[target].root.tensor.constant = None
    target.fake_mode.epoch += 1


def _replace(b: Builder, target: Tensor, new: Tensor) -> None:
    """Give a tensor another's shape, strides and contents."""
    with b.paused():
        target.resize_([new.untyped_storage().nbytes() // new.element_size()])
        target.as_strided_(new.shape, new.stride(), new.storage_offset())
    b.aliases.move(new, target)


def _put(b: Builder, view: View, new: Tensor) -> Tensor:
    """Return the contents of a view's parent, after a write to the view."""
    parent, (args, kwargs) = view.parent.tensor, view.call
    if inverse := _INVERSES.get(get_names(view.operator)[1]):
        return inverse(parent, new, *args, **kwargs).to(parent.dtype)
    # The same view of the parent's positions says where each element goes.
    with b.paused():
        positions = torch.empty_strided(parent.shape, parent.stride(), dtype=torch.int64)
    b.bind(positions, b.reshape(torch.arange(parent.numel()), parent.shape))
    return parent.flatten().index_put([view.take(positions).flatten()], new.flatten()).view(parent.shape)
