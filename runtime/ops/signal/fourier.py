"""Discrete Fourier transforms. A complex tensor has a last axis of (real, imaginary)."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import numpy as np

from twinfer.runtime.dtypes import FLOATS, DType
from twinfer.runtime.interpreter import HostTensor
from twinfer.runtime.lowering.builder import Builder, placed
from twinfer.runtime.lowering.tensors import Tensor
from twinfer.runtime.op import Op, Operand, common_type, op, require_integers
from twinfer.runtime.ops.samples import F32_ONLY, Sample, fixed, given, normal
from twinfer.runtime.ops.signal import fft
from twinfer.runtime.shapes import Dim, Shape, axes_of, choose, require

_WIDE = [DType.f32, DType.f64]
_OVERRUNS = "it gives garbage or crashes on this padded signal"


def as_complex(pairs: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(pairs).view(np.complex128)[..., 0]


def as_pairs(values: np.ndarray) -> np.ndarray:
    return np.stack([values.real, values.imag], -1)


def require_complex(x: Operand) -> None:
    require(x.rank >= 2, f"a complex signal needs two axes or more, but the shape is {list(x.shape)}")
    require(x.shape[-1] == 2, f"the last axis must hold real and imaginary parts, but the shape is {list(x.shape)}")


@op()
class _Transform(Op):
    takes_complex: ClassVar[bool] = True
    gives_complex: ClassVar[bool] = True
    formula: ClassVar[Any]

    def dtypes(self, x: DType, axes: DType, sizes: DType | None = None) -> DType:
        require_integers(axes=axes, signal_size=sizes)
        return common_type(x, among=FLOATS)

    def shapes(self, x: Operand, axes: Operand, sizes: Operand | None = None) -> Shape:
        chosen, lengths = self.find_geometry(x, axes, sizes)
        if not self.takes_complex:
            require(lengths[-1] >= 1, "the signal is empty")
            lengths[-1] = lengths[-1] // 2 + 1
        shape = placed(x.shape[:-1] if self.takes_complex else x.shape, chosen, lengths)
        return (*shape, 2) if self.gives_complex else shape

    def reference(self, x: np.ndarray, *integers: np.ndarray) -> np.ndarray:
        chosen, lengths = self.find_geometry(HostTensor(x, DType.f64), *(HostTensor(v, DType.i64) for v in integers))
        result = self.formula(as_complex(x) if self.takes_complex else x, lengths, chosen)
        return as_pairs(result) if self.gives_complex else result

    def find_geometry(
        self, x: Operand, axes: Operand, sizes: Operand | None = None
    ) -> tuple[tuple[int, ...], list[Dim]]:
        """Return the axes to transform, and the signal's length along each."""
        if self.takes_complex:
            require_complex(x)
        chosen = axes_of(axes.ints(), x.rank - 1 if self.takes_complex else x.rank)
        require(chosen, "there must be an axis to transform")
        defaults = [x.shape[axis] for axis in chosen]
        if not self.gives_complex:
            defaults[-1] = 2 * (defaults[-1] - 1)
        stated = sizes.ints() if sizes else [-1] * len(chosen)
        require(len(stated) == len(chosen), f"there are {len(chosen)} axes, but {len(stated)} signal sizes")
        lengths = [choose(size == -1, default, size) for size, default in zip(stated, defaults, strict=True)]
        for length in lengths:
            require(length >= 0, f"a signal cannot have the length {length}")
        return chosen, lengths


def _apply_along(k: Builder, x: Tensor, axis: int, is_complex: bool, change: Callable[[Tensor], Tensor]) -> Tensor:
    """Apply to any axis a function that works on a signal's last axis, not counting the axis of real and imaginary
    parts."""
    count = x.rank - 1 if is_complex else x.rank
    order = [*(a for a in range(count) if a != axis), axis]
    changed = change(k.transpose(x, [*order, *range(count, x.rank)]))
    return k.transpose(changed, [*np.argsort(order).tolist(), *range(count, changed.rank)])


def _resize(k: Builder, x: Tensor, axis: int, length: Dim) -> Tensor:
    return k.map(placed(x.shape, [axis], [length]), lambda i: x.at(*i, where=i[axis] < x.shape[axis]))


def _transform_axes(k: Builder, x: Tensor, axes: Sequence[int], lengths: Sequence[Dim], inverse: bool) -> Tensor:
    def one(signal: Tensor) -> Tensor:
        result = fft.transform(k, signal, 1 if inverse else -1)
        return k.elementwise(lambda v: v / signal.shape[-2], result) if inverse else result

    for axis, length in zip(axes, lengths, strict=True):
        x = _apply_along(k, _resize(k, x, axis, length), axis, True, one)
    return x


@op(7)
class DFT(_Transform):
    formula = staticmethod(np.fft.fftn)
    inverse: ClassVar[bool] = False

    def lower(self, k: Builder, x: Tensor, *integers: Tensor) -> Tensor:
        return _transform_axes(k, x, *self.find_geometry(x, *integers), self.inverse)

    samples = (
        Sample(normal(3, 12, 2), fixed([-1])),
        Sample(normal(5, 2, 6, 2), fixed([2, 0], DType.i32), given([-1, 7], DType.i32), types=F32_ONLY),
        Sample(normal(9, 3, 2), fixed([0, 1]), fixed([4, 1]), types=F32_ONLY),
        Sample(normal(2, 400, 2), fixed([1]), types=_WIDE, differs="it keeps four digits at this length"),
        Sample(normal(67, 2), fixed([0]), types=_WIDE),  # a prime
        Sample(normal(0, 2), fixed([0]), fixed([3]), types=F32_ONLY),
    )


@op(7)
class IDFT(DFT):
    formula = staticmethod(np.fft.ifftn)
    inverse = True


@op(9)
class RDFT(_Transform):
    formula = staticmethod(np.fft.rfftn)
    takes_complex = False

    def lower(self, k: Builder, x: Tensor, *integers: Tensor) -> Tensor:
        (*axes, last), (*lengths, length) = self.find_geometry(x, *integers)
        half = _apply_along(k, _resize(k, x, last, length), last, False, lambda signal: fft.of_real(k, signal))
        return _transform_axes(k, half, axes, lengths, inverse=False)

    samples = (
        Sample(normal(3, 12), fixed([-1])),
        Sample(normal(5, 2, 6), fixed([2, 0]), fixed([4, 7]), types=F32_ONLY, differs=_OVERRUNS),
        Sample(normal(2, 5, 6), fixed([1, 2]), types=F32_ONLY),
        Sample(normal(130), fixed([0]), types=F32_ONLY),
    )


@op(9)
class IRDFT(_Transform):
    formula = staticmethod(np.fft.irfftn)
    gives_complex = False
    choices = "The last of the axes is cut or padded to the signal's length / 2 + 1 before it is mirrored, as in NumPy."

    def lower(self, k: Builder, x: Tensor, *integers: Tensor) -> Tensor:
        (*axes, last), (*lengths, length) = self.find_geometry(x, *integers)
        half = _transform_axes(k, x, axes, lengths, inverse=True)
        return _apply_along(k, half, last, True, lambda spectrum: fft.to_real(k, spectrum, length))

    samples = (
        Sample(normal(3, 7, 2), fixed([-1])),
        Sample(normal(4, 2, 6, 2), fixed([2, 0]), fixed([-1, 7]), types=F32_ONLY, differs=_OVERRUNS),
        Sample(normal(2, 5, 4, 2), fixed([1, 2]), types=F32_ONLY),
        Sample(normal(2, 9, 2), fixed([1]), fixed([6]), types=F32_ONLY),
        Sample(normal(2, 3, 2), fixed([1]), fixed([11]), types=F32_ONLY, differs=_OVERRUNS),
    )
