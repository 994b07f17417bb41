"""Intercepts every operator that is applied to fake tensors, and translates it or has PyTorch decompose it."""

from __future__ import annotations

import contextlib
import importlib
import pkgutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache, partial
from typing import Any

import sympy
import torch
from torch import Tensor
from torch._decomp import decomposition_table
from torch._dispatch.python import enable_python_dispatcher
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from twinfer.runtime.graph import Value
from twinfer.runtime.pytorch import ops
from twinfer.runtime.pytorch.aliases import Held, Pair, View
from twinfer.runtime.pytorch.builder import Builder
from twinfer.runtime.pytorch.elements import get_element_type, to_array
from twinfer.runtime.pytorch.mutation import mutate
from twinfer.runtime.pytorch.registry import FAKES, LINEAR, find_rule, get_names
from twinfer.runtime.pytorch.sizes import is_fixed, is_same
from twinfer.runtime.pytorch.sources import Source

aten = torch.ops.aten

_QUERIES = {
    *("prim.device", "prim.layout", "dim", "size", "stride", "numel", "storage_offset", "is_contiguous"),
    *("sym_size", "sym_stride", "sym_numel", "sym_storage_offset", "sym_is_contiguous", "is_same_size"),
    *("is_strides_like_format", "is_non_overlapping_and_dense"),
    *("_assert_scalar", "sym_constrain_range", "sym_constrain_range_for_size"),
}
"""These operators ask or tell something of shapes, and make no layer."""
_CHECKS = {"_assert_async", "_assert_tensor_metadata", "_linalg_check_errors"}
"""IR cannot raise an error, so these are left out."""
_PLACEMENT = {"layout", "device", "pin_memory", "memory_format", "non_blocking"}
"""These arguments do not change a tensor's values, so no rule is given them."""
_DEEPEST_RECURSION = 3


class Tracer(TorchDispatchMode):
    def __init__(self, fake_mode: FakeTensorMode) -> None:
        super().__init__()
        _import_rules()
        self.builder = Builder()
        self.assumptions: dict[Any, Source] = {}
        """A translation took each of these for granted of the sizes, though PyTorch's own operator does not."""
        self.shape_env = fake_mode.shape_env
        self.bounds = dict(self.shape_env.var_to_range)
        """These are the ranges of the sizes before any assumption narrowed them."""
        self._fake_mode = fake_mode
        self._decomposing: list[Any] = []
        self._adopted: dict[int, tuple[Tensor, Tensor]] = {}

    @contextlib.contextmanager
    def tracing(self) -> Iterator[None]:
        """Trace below autograd, where composite operators such as `linear` still arrive whole."""
        self._fake_mode.epoch += 1
        with (
            torch.no_grad(),
            enable_python_dispatcher(),
            self._fake_mode,
            self.shape_env.ignore_fresh_unbacked_symbols(),
            torch._C._AutoDispatchBelowADInplaceOrView(),
            self,
        ):
            yield

    def adopt(self, tensor: Tensor) -> Tensor:
        """Return a real tensor as a traced constant."""
        b = self.builder
        if id(tensor) not in self._adopted:
            if tensor.layout is not torch.strided or tensor.is_meta:
                raise b.refuse("a weight is sparse, or has no data")
            with _disable_current_modes():
                value = b.layers.constant(to_array(tensor), get_element_type(tensor.dtype))
            self._adopted[id(tensor)] = tensor, self.enter(value, tensor)
        return self._adopted[id(tensor)][1]

    def enter(self, value: Value, example: Tensor) -> Tensor:
        """Return a tensor like the example, which holds a value that comes from outside the program."""
        b = self.builder
        with b.paused():
            tensor = torch.empty_strided(example.shape, example.stride(), dtype=example.dtype)
        b.sizes.learn_shape(tensor.shape, value)
        b.bind(tensor, b.unpack(value, tensor.ndim) if tensor.is_complex() else value)
        b.aliases[tensor].offset = example.storage_offset()
        return tensor

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = get_names(operator)[1]
        if self.builder.is_paused or name in _QUERIES:
            return operator(*args, **(kwargs or {}))
        if name in _CHECKS:
            return None
        with self:
            leaves, tree = pytree.tree_flatten((args, kwargs or {}))
            args, kwargs = pytree.tree_unflatten(map(self._prepare, leaves), tree)
            return self._call(operator, args, kwargs, any(map(_is_complex, leaves)))

    def _prepare(self, argument: Any) -> Any:
        if isinstance(argument, Tensor) and not isinstance(argument, FakeTensor):
            return self.adopt(argument)
        return torch.device("cpu") if isinstance(argument, torch.device) else argument

    def _call(self, operator: Any, args: Sequence[Any], kwargs: Mapping[str, Any], is_complex: bool) -> Any:
        b, (overload, name) = self.builder, get_names(operator)
        if operator._schema.is_mutable:
            result = operator.decompose(*args, **kwargs)
            result = mutate(b, operator, args, kwargs) if result is NotImplemented else result
            return self._decompose(operator, args, kwargs, is_complex) if result is NotImplemented else result
        rule = find_rule(operator, is_complex)
        if is_complex and rule is None and (data := LINEAR.get(overload) or LINEAR.get(name)):
            rule = partial(_apply_by_parts, operator, data)
        if rule is None and (result := operator.decompose(*args, **kwargs)) is not NotImplemented:
            return result
        if name == "as_strided":
            args = self._view_root(*args)
        with b.paused():
            out = FAKES.get(overload, operator)(*args, **kwargs)
        outs = list(out) if isinstance(out, list | tuple) else [out]
        if any(isinstance(x, Tensor) and x.layout is not torch.strided for x in outs):
            raise b.refuse("IR has no sparse tensors")
        if outs and all(map(self._is_empty, outs)):
            results: Any = [None] * len(outs)
        else:
            with self._noting_assumptions():
                plain = {key: value for key, value in kwargs.items() if key not in _PLACEMENT}
                results = rule(b, out, *args, **plain) if rule else NotImplemented
                if results is NotImplemented:
                    results = self._decompose(operator, args, kwargs, is_complex)
            results = results if isinstance(out, list | tuple) else [results]
        for n, (x, result) in enumerate(zip(outs, results, strict=True)):
            if isinstance(x, Tensor):
                held = self._settle(operator, x, result)
                if any(x is argument for argument in args):  # a fake view may be the very tensor that it views
                    with b.paused():
                        outs[n] = x = aten.alias(x)
                part = n if isinstance(out, list | tuple) else None
                b.bind(
                    x, held, View(b.aliases[args[0]], operator, (args[1:], kwargs), part) if operator.is_view else None
                )
            elif x is not None:
                b.sizes.learn(x, partial(b.read, result))
        return type(out)(outs) if isinstance(out, list | tuple) else outs[0]

    def _is_empty(self, x: Any) -> bool:
        is_shaped = isinstance(x, Tensor) and all(map(self.builder.sizes.knows, x.shape))
        return is_shaped and any(is_same(size, 0) for size in x.shape)

    def _decompose(self, operator: Any, args: Sequence[Any], kwargs: Mapping[str, Any], is_complex: bool) -> Any:
        """Apply PyTorch's decomposition. That of an operator which has none in truth leads back to the operator."""
        candidates: list[Callable[..., Any] | None] = [
            operator.decompose,
            decomposition_table.get(operator),
            getattr(operator, "impl_aten", None),
        ]
        if self._decomposing.count(operator) < _DEEPEST_RECURSION:
            self._decomposing.append(operator)
            try:
                for decomposition in filter(None, candidates):
                    if (result := decomposition(*args, **kwargs)) is not NotImplemented:
                        return result
            except GuardOnDataDependentSymNode:
                raise self.builder.refuse(f"the decomposition of {operator} needs values of the data") from None
            finally:
                self._decomposing.pop()
        if torch.Tag.nondeterministic_seeded in operator.tags:
            raise self.builder.refuse(f"{operator} draws from PyTorch's random generator, which IR cannot follow")
        case = " for complex tensors" if is_complex else " for these arguments" if find_rule(operator, False) else ""
        raise self.builder.refuse(f"twinfer has no translation of {operator}{case}")

    def _settle(self, operator: Any, out: Tensor, result: Any) -> Held:
        """Return a rule's result in the type of the operator's own. A result of None is zeros."""
        b = self.builder
        if isinstance(result, Tensor):
            sizes = zip(result.shape, out.shape, strict=False)
            if result.ndim != out.ndim or any(is_fixed(x, y) and x != y for x, y in sizes):
                if is_same(out.numel(), 0):
                    return self._settle(operator, out, None)
                raise b.refuse(f"{operator} has the shape {list(out.shape)}, but decomposes to {list(result.shape)}")
            result = b.aliases.read(self._prepare(result))
        elif result is None:
            result = b.fill(out.shape, 0, out.dtype)
        if not out.is_complex():
            return b.read(result.real if isinstance(result, Pair) else result, out.dtype)
        parts = result if isinstance(result, Pair) else (result, b.fill(out.shape, 0, out.dtype))
        return Pair(*(b.read(part, out.dtype) for part in parts))

    def _view_root(self, x: Tensor, size: Any, stride: Any, offset: Any = None) -> tuple[Any, ...]:
        """Return the arguments of `as_strided` for the tensor that owns the memory, which is what it really views."""
        root = self.builder.aliases[x].root
        if root.tensor.dtype is not x.dtype or root.offset is None:
            raise self.builder.refuse("as_strided reads memory whose layout is not known")
        offset = x.storage_offset() if offset is None else offset - root.offset
        if is_fixed(offset) and offset < 0:
            raise self.builder.refuse("as_strided reads memory that lies before the tensor")
        return root.tensor, size, stride, offset

    @contextlib.contextmanager
    def _noting_assumptions(self) -> Iterator[None]:
        guards = self.shape_env.guards
        count = len(guards)
        yield
        for guard in guards[count:]:
            # That a size is neither 0 nor 1 decides only strides, and is what PyTorch takes for granted of every size.
            if not (isinstance(guard.expr, sympy.Ne) and guard.expr.rhs in (0, 1)):
                self.assumptions.setdefault(guard.expr, self.builder.layers.source)


@cache
def _import_rules() -> None:
    for module in pkgutil.iter_modules(ops.__path__, f"{ops.__name__}."):
        importlib.import_module(module.name)


def _is_complex(argument: Any) -> bool:
    dtype = argument.dtype if isinstance(argument, Tensor) else argument
    return dtype.is_complex if isinstance(dtype, torch.dtype) else isinstance(argument, complex)


def _apply_by_parts(operator: Any, data: Sequence[int], b: Builder, out: Any, *args: Any, **kwargs: Any) -> Any:
    """Apply a linear operator to the real parts of its data, and then to the imaginary parts."""
    first = out[0] if isinstance(out, list | tuple) else out
    dtype = first.dtype.to_real()

    def apply(part: int) -> Any:
        def take(x: Any) -> Any:
            if isinstance(x, Tensor):
                return b.split(x, dtype)[part]
            return (x.real, x.imag)[part] if isinstance(x, complex) else (x, 0)[part]

        operands = [pytree.tree_map(take, x) if n in data else x for n, x in enumerate(args)]
        return operator(*operands, **{key: dtype if key == "dtype" else value for key, value in kwargs.items()})

    if not first.is_complex():
        return apply(0)
    return pytree.tree_map(lambda real, imag: Pair(b.read(real), b.read(imag)), apply(0), apply(1))
