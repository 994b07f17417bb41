"""The short-time Fourier transform and its inverse."""

from __future__ import annotations

import operator

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from twinfer.kernels.ir import functions as fn
from twinfer.kernels.ir.expr import Expr
from twinfer.runtime.dtypes import FLOATS, DType
from twinfer.runtime.lowering.builder import Builder
from twinfer.runtime.lowering.tensors import Index, Tensor
from twinfer.runtime.op import Op, Operand, common_type, op, require_integers
from twinfer.runtime.ops.samples import F32_ONLY, Sample, fixed, given, normal, uniform
from twinfer.runtime.ops.signal import fft
from twinfer.runtime.ops.signal.fourier import as_complex, as_pairs, require_complex
from twinfer.runtime.shapes import Dim, Shape, ceil_div, least, require, same


@op()
class _Framed(Op):
    def dtypes(self, x: DType, window: DType, size: DType, step: DType, length: DType | None = None) -> DType:
        require_integers(frame_size=size, frame_step=step, signal_length=length)
        return common_type(x, window, among=FLOATS)


def _read_framing(window: Operand, frame_size: Operand, frame_step: Operand) -> tuple[Dim, Dim]:
    size, step = frame_size.item(), frame_step.item()
    require((size >= 1) & (step >= 1), f"the frame's size and step must be positive, not {size} and {step}")
    require(window.rank == 1, f"the window must have one axis, not {window.rank}")
    require(window.shape[0] <= size, f"a window of {window.shape[0]} does not fit in a frame of {size}")
    return size, step


def _centre_window(window: np.ndarray, size: int) -> np.ndarray:
    spare = size - len(window)
    return np.pad(window, (spare // 2, spare - spare // 2))


def _read_weight(window: Tensor, size: Dim, offset: Expr, where: Expr | bool = True) -> Expr:
    position = offset - (size - window.shape[0]) // 2
    return window.at(position, where=fn.inside(position, window.shape[0]) & where)


def _swap_frames(k: Builder, x: Tensor) -> Tensor:
    return k.transpose(x, [*range(x.rank - 3), x.rank - 2, x.rank - 3, x.rank - 1])


@op(15)
class STFT(_Framed):
    transpose_frames: bool = False

    choices = "A window shorter than the frame is centred in it, as for ISTFT."

    def shapes(self, signal: Operand, window: Operand, frame_size: Operand, frame_step: Operand) -> Shape:
        require(signal.rank in (1, 2), f"the signal must have one or two axes, not {signal.rank}")
        size, step = _read_framing(window, frame_size, frame_step)
        require(size <= signal.shape[-1], f"a frame of {size} does not fit in a signal of {signal.shape[-1]}")
        frames, bins = (signal.shape[-1] - size) // step + 1, size // 2 + 1
        return (*signal.shape[:-1], *((bins, frames) if self.transpose_frames else (frames, bins)), 2)

    def reference(self, signal: np.ndarray, window: np.ndarray, size: np.ndarray, step: np.ndarray) -> np.ndarray:
        frames = sliding_window_view(signal, size.item(), -1)[..., :: step.item(), :]
        spectra = np.fft.rfft(frames * _centre_window(window, size.item()))
        return as_pairs(spectra.mT if self.transpose_frames else spectra)

    def lower(self, k: Builder, signal: Tensor, window: Tensor, frame_size: Tensor, frame_step: Tensor) -> Tensor:
        size, step = frame_size.item(), least(frame_step.item(), signal.shape[-1])
        frames = k.map(
            (*signal.shape[:-1], (signal.shape[-1] - size) // step + 1, size),
            lambda i: signal.at(*i[:-2], i[-2] * step + i[-1]) * _read_weight(window, size, i[-1]),
        )
        spectra = fft.of_real(k, frames)
        return _swap_frames(k, spectra) if self.transpose_frames else spectra

    samples = (
        Sample(normal(2, 56), uniform(0, 1, 7), fixed(12), fixed(5)),
        Sample(
            normal(37), normal(11), given(11, DType.i32), given(3, DType.i32), transpose_frames=True, types=F32_ONLY
        ),
        Sample(normal(1, 300), normal(128).const(), fixed(128), fixed(160), types=F32_ONLY),
    )


@op(16)
class ISTFT(_Framed):
    center: bool = False
    normalized: bool = False

    choices = (
        "Frames are windowed, added, and divided by the sum of the squared windows; where that is 0 the result is 0. "
        "As in OpenVINO, centring takes frame_size // 2 samples off each end, so an odd frame leaves one more."
    )

    def shapes(
        self, x: Operand, window: Operand, frame_size: Operand, frame_step: Operand, length: Operand | None = None
    ) -> Shape:
        require(x.rank in (3, 4), f"the data must have three or four axes, not {x.rank}")
        require_complex(x)
        size, step = _read_framing(window, frame_size, frame_step)
        same(x.shape[-3], size // 2 + 1, "the number of frequencies and frame_size / 2 + 1")
        require(x.shape[-2] >= 1, "there must be a frame")
        return (*x.shape[:-3], length.item() if length else self._count_samples(x.shape[-2], size, step))

    def reference(self, x: np.ndarray, window: np.ndarray, *integers: np.ndarray) -> np.ndarray:
        size, step, *stated = (value.item() for value in integers)
        length = stated[0] if stated else self._count_samples(x.shape[-2], size, step)
        weights = _centre_window(window, size)
        frames = np.fft.irfft(as_complex(x).mT, size, norm="ortho" if self.normalized else "backward") * weights
        margin = size // 2 if self.center else 0
        places = np.arange(x.shape[-2])[:, None] * min(step, length + size) + np.arange(size) - margin
        is_kept = (places >= 0) & (places < length)
        total, power = np.zeros((*x.shape[:-3], length)), np.zeros(length)
        np.add.at(total.T, places[is_kept], frames[..., is_kept].T)
        np.add.at(power, places[is_kept], np.broadcast_to(weights**2, places.shape)[is_kept])
        return np.where(power == 0, 0, total / power)

    def lower(self, k: Builder, x: Tensor, window: Tensor, *integers: Tensor) -> Tensor:
        shape, size = self.shapes(x, window, *integers), integers[0].item()
        step = least(integers[1].item(), shape[-1] + size)
        frames = fft.to_real(k, _swap_frames(k, x), size)
        gain = fn.sqrt(fn.as_expr(size, x.scalar)) if self.normalized else 1

        def overlap(i: Index, r: Index) -> tuple[Expr, Expr]:
            place = i[-1] + (size // 2 if self.center else 0)
            frame, offset = place // step - r[0], place % step + r[0] * step
            exists = fn.inside(frame, x.shape[-2]) & (offset < size)
            return frames.at(*i[:-1], frame, offset, where=exists), _read_weight(window, size, offset, exists)

        def element(i: Index) -> Expr:
            overlaps = [ceil_div(size, step)]
            total = k.reduce("sum", overlaps, lambda r: operator.mul(*overlap(i, r)))
            power = k.reduce("sum", overlaps, lambda r: fn.power(overlap(i, r)[1], 2))
            return fn.where(power.eq(0), 0, total * gain / power)

        return k.map(shape, element)

    def _count_samples(self, frames: Dim, size: Dim, step: Dim) -> Dim:
        return (frames - 1) * step + (size % 2 if self.center else size)

    samples = (
        Sample(normal(2, 7, 5, 2), uniform(0.5, 1, 9), fixed(12), fixed(5)),
        Sample(normal(5, 6, 2), uniform(0.5, 1, 8), fixed(8), fixed(2), center=True, normalized=True, types=F32_ONLY),
        Sample(
            normal(6, 4, 2),
            uniform(0.5, 1, 11),
            fixed(11),
            fixed(3),
            given([25], DType.i64),
            center=True,
            types=F32_ONLY,
        ),
        Sample(
            normal(3, 3, 2), uniform(0.5, 1, 4), given(4, DType.i64), given(6, DType.i64), fixed(14), types=F32_ONLY
        ),
        Sample(normal(3, 4, 2), normal(5), fixed(5), fixed(2), center=True, types=F32_ONLY),
    )
