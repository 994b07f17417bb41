"""Random numbers. They come from the host, so that a seed gives the same ones on every device."""

from __future__ import annotations

import math
import secrets
from typing import Literal

import numpy as np

from twinfer.runtime.deadline import poll_deadline
from twinfer.runtime.dtypes import FLOATS, DType
from twinfer.runtime.op import Op, Operand, common_type, op, require_integers
from twinfer.runtime.ops.movement.base import require_single
from twinfer.runtime.ops.samples import Sample, fixed, given, normal, uniform
from twinfer.runtime.shapes import Shape, require

_WORD = 0xFFFFFFFF
_FRACTION_BITS = {DType.bf16: 7, DType.f16: 10, DType.f32: 23, DType.f64: 52}
_INDICES = (DType.i32, DType.i64)
_OWN_STREAM = "the specification leaves the stream of numbers open"


def _philox(key: int, stream: int, count: int) -> np.ndarray:
    """Return 32-bit words from Philox 4x32-10. NumPy has only the 64-bit generator, which gives other numbers."""
    blocks: np.ndarray = np.arange(-(-count // 4), dtype=np.uint64)
    a, b, c, d = blocks & _WORD, blocks >> 32, np.full_like(blocks, stream & _WORD), np.full_like(blocks, stream >> 32)
    for step in range(10):
        low_key, high_key = (key + step * 0x9E3779B9) & _WORD, ((key >> 32) + step * 0xBB67AE85) & _WORD
        first, second = a * 0xD2511F53, c * 0xCD9E8D57
        a, b, c, d = second >> 32 ^ b ^ low_key, second & _WORD, first >> 32 ^ d ^ high_key, first & _WORD
    return np.stack([a, b, c, d], -1).reshape(-1)[:count]


def _join_words(high: np.ndarray, low: np.ndarray) -> np.ndarray:
    return high << 32 | low


def _make_fractions(words: np.ndarray, bits: int) -> np.ndarray:
    """Return numbers in [0, 1) with this many binary places, made from one word each or from two."""
    whole = _join_words(words[::2], words[1::2]) if bits > 32 else words
    return (whole & (1 << bits) - 1) / 2.0**bits


@op()
class _Seeded(Op):
    global_seed: int = 0
    op_seed: int = 0

    foldable = False

    def seeds(self) -> tuple[int, int]:
        return (self.global_seed % 2**64, self.op_seed % 2**64) if self.is_seeded else (secrets.randbits(64), 0)

    @property
    def is_seeded(self) -> bool:
        return bool(self.global_seed or self.op_seed)


@op(8)
class RandomUniform(_Seeded):
    output_type: DType
    alignment: Literal["tensorflow", "pytorch"] = "tensorflow"

    types = (*FLOATS, *_INDICES)
    choices = "With a seed, every call gives the same numbers. A 64-bit value is made of two 32-bit words."

    def dtypes(self, shape: DType, low: DType, high: DType) -> DType:
        require_integers(shape=shape)
        return common_type(self.output_type, low, high, among=self.types)

    def shapes(self, shape: Operand, low: Operand, high: Operand) -> Shape:
        require(shape.rank == 1, f"the shape must be a list, not of rank {shape.rank}")
        require_single(minval=low, maxval=high)
        return tuple(shape.ints())

    def reference(self, shape: np.ndarray, minval: np.ndarray, maxval: np.ndarray) -> np.ndarray:
        count, low, high = math.prod(shape.tolist()), minval.item(), maxval.item()
        require(low < high, f"minval must be below maxval, but they are {low} and {high}")
        draw = self._draw_floats if self.output_type.is_float else self._draw_integers
        return draw(count, low, high).reshape(shape)

    def _draw_floats(self, count: int, low: float, high: float) -> np.ndarray:
        bits = _FRACTION_BITS[self.output_type] + (self.alignment == "pytorch")
        return _make_fractions(self._draw_words(count * (2 if bits > 32 else 1)), bits) * (high - low) + low

    def _draw_integers(self, count: int, low: int, high: int) -> np.ndarray:
        if self.alignment == "pytorch":
            words = (
                _join_words(*self._draw_words(2 * count).reshape(-1, 2).T)
                if high - low >= 2**32
                else self._draw_words(count)
            )
        elif self.output_type is DType.i64:
            words = _join_words(*self._draw_words(2 * count).reshape(-1, 2).T[::-1])
        else:
            words = self._draw_words(count)
        return (words % (high - low)).astype(np.int64) + low

    def _draw_words(self, count: int) -> np.ndarray:
        key, stream = self.seeds()
        if self.alignment == "tensorflow":
            return _philox(key, stream, count)
        return np.random.RandomState(key & _WORD).randint(0, 2**32, count, np.uint32).astype(np.uint64)

    samples = tuple(
        Sample(
            given([3, 7], DType.i64),
            fixed(-2, None),
            fixed(9, None),
            output_type=lambda dtype: dtype,
            global_seed=150,
            op_seed=10,
            alignment=alignment,
        )
        for alignment in ("tensorflow", "pytorch")
    )


@op(13)
class Multinomial(_Seeded):
    convert_type: DType
    with_replacement: bool = False
    log_probs: bool = False

    choices = (
        "The draws are those of RandomUniform in f64, so with a seed every call gives the same classes. "
        "A class of probability 0 is never drawn; a row with too few others, or with bad values, is an error."
    )

    def dtypes(self, probabilities: DType, count: DType) -> DType:
        common_type(probabilities, among=FLOATS)
        require_integers(num_samples=count)
        require(self.convert_type in _INDICES, f"convert_type must be i32 or i64, not {self.convert_type}")
        return self.convert_type

    def shapes(self, probabilities: Operand, count: Operand) -> Shape:
        require(probabilities.rank == 2, f"the probabilities must be [batch, classes], not {list(probabilities.shape)}")
        (batch, classes), wanted = probabilities.shape, count.item()
        require(classes >= (1 if self.with_replacement else wanted), f"cannot draw {wanted} from {classes} classes")
        return batch, wanted

    def reference(self, probabilities: np.ndarray, count: np.ndarray) -> np.ndarray:
        shape = len(probabilities), count.item()
        draws = _make_fractions(_philox(*self.seeds(), 2 * math.prod(shape)), 52).reshape(shape)
        if self.with_replacement:
            return self._draw_classes(probabilities, draws)
        left, chosen = probabilities.copy(), []
        for column in draws.T:
            poll_deadline()
            chosen.append(self._draw_classes(left, column[:, None]))
            np.put_along_axis(left, chosen[-1], -np.inf if self.log_probs else 0, 1)
        return np.concatenate(chosen, 1)

    def _draw_classes(self, values: np.ndarray, draws: np.ndarray) -> np.ndarray:
        weights = np.exp(values - values.max(1, keepdims=True)) if self.log_probs else values
        totals = np.cumsum(weights, 1)
        is_sound = (weights >= 0).all() and np.isfinite(totals).all() and (totals[:, -1] > 0).all()
        require(is_sound, "probabilities must be finite and not negative, with a positive one for every draw")
        return np.stack([np.searchsorted(row / row[-1], own, "right") for row, own in zip(totals, draws, strict=True)])

    samples = tuple(
        Sample(
            normal(3, 9) if is_log else uniform(0.1, 2, 3, 9),
            fixed(7),
            convert_type=DType.i32 if is_log else DType.i64,
            with_replacement=replaces,
            log_probs=is_log,
            global_seed=234,
            differs=_OWN_STREAM,
        )
        for is_log in (False, True)
        for replaces in (False, True)
    )
