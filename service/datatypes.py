"""The names that element types have on the wire."""

from typing import NamedTuple

from twinfer.runtime.dtypes import DType
from twinfer.runtime.errors import InputError


class Datatype(NamedTuple):
    name: str
    element: DType
    paired: bool = False
    """It is a complex type. IR holds it as floats with a last dimension of 2."""

    def held_shape(self, shape: list[int]) -> tuple[int, ...]:
        return (*shape, 2) if self.paired else tuple(shape)


def _name(dtype: DType) -> str:
    irregular = {DType.boolean: "BOOL", DType.string: "BYTES", DType.bf16: "BF16", DType.nf4: "NF4"}
    prefix = {"signed": "INT", "unsigned": "UINT"}.get(dtype.kind, "FP")
    return irregular.get(dtype) or prefix + dtype.name[1:].upper()


_PLAIN = {dtype: Datatype(_name(dtype), dtype) for dtype in DType}
DATATYPES = (*_PLAIN.values(), Datatype("COMPLEX64", DType.f32, True), Datatype("COMPLEX128", DType.f64, True))
SPELLINGS = {datatype.name: datatype for datatype in DATATYPES} | {dtype.name: _PLAIN[dtype] for dtype in DType}
_FOLDED = {spelling.lower(): datatype for spelling, datatype in SPELLINGS.items()}


def datatype_of(dtype: DType) -> Datatype:
    return _PLAIN[dtype]


def datatype_named(spelling: str) -> Datatype:
    """Return the datatype that has the protocol's spelling or IR's, in either letter case."""
    if (datatype := _FOLDED.get(spelling.lower())) is None:
        raise InputError(f"unknown datatype {spelling[:40]!r}; use one of {', '.join(d.name for d in DATATYPES)}")
    return datatype
