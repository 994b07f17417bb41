"""Between a tensor of strings and its text as bytes."""

import numpy as np

from twinfer.runtime import limits
from twinfer.runtime.dtypes import DType
from twinfer.runtime.op import Op, Operand, common_type, op, require_integers
from twinfer.runtime.ops.samples import Sample, given, normal
from twinfer.runtime.shapes import Shape, require, same_shape
from twinfer.runtime.traits import Trait

_TEXT = given(list("twin größe".encode()), DType.u8)


@op(15)
class StringTensorPack(Op):
    traits = Trait.EXACT
    types = (DType.i32, DType.i64)
    choices = "A range that runs backwards or leaves `symbols` is an error."
    samples = (
        Sample(given([0, 4, 5]), given([4, 4, 12]), _TEXT),
        Sample(given([[5, 0], [1, 0]]), given([[12, 12], [3, 1]]), _TEXT),
    )

    def dtypes(self, begins: DType, ends: DType, symbols: DType) -> DType:
        require_integers(begins=common_type(begins, ends))
        common_type(symbols, among=[DType.u8])
        return DType.string

    def shapes(self, begins: Operand, ends: Operand, symbols: Operand) -> Shape:
        require(symbols.rank == 1, f"symbols must have rank 1, not {symbols.rank}")
        return same_shape(begins.shape, ends.shape, "the shapes of begins and ends")

    def reference(self, begins: np.ndarray, ends: np.ndarray, symbols: np.ndarray) -> np.ndarray:
        inside = (begins >= 0) & (begins <= ends) & (ends <= symbols.size)
        require(inside.all(), f"each string must begin and then end within the {symbols.size} symbols")
        limits.check_tensor([int((ends - begins).sum())], DType.u8)  # ranges may overlap
        text = symbols.tobytes()
        strings = [text[begin:end] for begin, end in zip(begins.flat, ends.flat, strict=True)]
        return np.array(strings, object).reshape(begins.shape)


@op(15)
class StringTensorUnpack(Op):
    traits = Trait.EXACT
    types = (DType.string,)
    samples = (Sample(normal(5)), Sample(normal(2, 3)), Sample(given([b"", "größe".encode(), b""])), Sample(normal(0)))

    def dtypes(self, strings: DType) -> list[DType]:
        common_type(strings, among=self.types)
        return [DType.i32, DType.i32, DType.u8]

    def shapes(self, strings: Operand) -> list[Shape | tuple[None]]:
        return [strings.shape, strings.shape, (None,)]

    def reference(self, strings: np.ndarray) -> list[np.ndarray]:
        lengths = np.array([len(text) for text in strings.flat], np.int64)
        require(lengths.sum() <= DType.i32.limits[1], "the text is too long for i32 offsets")
        ends = np.cumsum(lengths)
        symbols = np.frombuffer(b"".join(strings.flat), np.uint8)
        return [(ends - lengths).reshape(strings.shape), ends.reshape(strings.shape), symbols]
