"""How each element type is computed on, and how it is stored."""

from twinfer.kernels.ir import formats
from twinfer.kernels.ir import functions as fn
from twinfer.kernels.ir.expr import BOOL, F32, I8, INDEX, U8, Expr, Scalar
from twinfer.kernels.ir.opcodes import Opcode
from twinfer.runtime.dtypes import DType

_BY_HOLDER = {scalar.numpy: scalar for scalar in Scalar if scalar is not INDEX}


def compute_type(dtype: DType) -> Scalar:
    """Return the type to compute in: F32 for narrow floats, and bytes for narrow integers."""
    return F32 if dtype.name in formats.FORMATS else _BY_HOLDER[dtype.numpy]


def natural_dtype(scalar: Scalar) -> DType:
    return DType.boolean if scalar is BOOL else DType.i64 if scalar is INDEX else DType[scalar.name.lower()]


def rounded(e: Expr, dtype: DType) -> Expr:
    """Return what the Convert op gives, in the type's compute type."""
    if dtype.name in formats.FORMATS:
        return e if e.op is Opcode.READ and e.value.dtype is dtype else formats.rounded(e, dtype.name)
    value = e.to(compute_type(dtype))
    if not dtype.is_packed:
        return value
    spare = 8 - dtype.bits
    return fn.clamp(value, *dtype.limits) if e.type.is_float else value << spare >> spare


def storage_type(dtype: DType) -> Scalar:
    """Return the type that a tensor is stored in, which is that of its NumPy array."""
    if dtype is DType.boolean:
        return U8
    return F32 if dtype is DType.nf4 else formats.FORMATS.get(dtype.name) or compute_type(dtype)


def to_storage(value: Expr, dtype: DType) -> Expr:
    stored = storage_type(dtype)
    return formats.encode(value, dtype.name) if dtype.is_float and not stored.is_float else value.to(stored)


def from_storage(bits: Expr, dtype: DType) -> Expr:
    """Return the value of a stored element, or of the code of a 4-bit constant, which stays packed."""
    if dtype.is_float and not bits.type.is_float:
        return formats.decode(bits, dtype.name)
    if dtype is DType.i4 and bits.type is U8:
        return bits.to(I8) << 4 >> 4
    return bits.to(compute_type(dtype))
