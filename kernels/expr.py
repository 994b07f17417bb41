"""The released import path of what `twinfer.kernels.ir.expr` defines."""

from twinfer.kernels.ir.expr import (
    BOOL,
    F32,
    F64,
    I8,
    I16,
    I32,
    I64,
    INDEX,
    U8,
    U16,
    U32,
    U64,
    Expr,
    Like,
    Scalar,
    const,
)

__all__ = [
    "BOOL",
    "F32",
    "F64",
    "I8",
    "I16",
    "I32",
    "I64",
    "INDEX",
    "U8",
    "U16",
    "U32",
    "U64",
    "Expr",
    "Like",
    "Scalar",
    "const",
]
