"""The operations that an expression can be."""

from enum import StrEnum, auto


class Opcode(StrEnum):
    """An opcode says what an expression computes. It equals its name in lower case, which is accepted in its place.

    The first group has args and a value of these kinds. The others are functions of their args alone.

    | opcode | args | value |
    |---|---|---|
    | CONST | | the number |
    | SYMBOL | | (id, least value): a size that is an argument of the kernel |
    | VAR | its extent, if that is the same in every iteration | id: a loop counter, from 0 |
    | CARRY | | id: a value that a fold hands from one iteration to the next |
    | POLY, PRODUCT | see `polynomials` | |
    | READ | mask, one index an axis | a tensor of the compiler's; none is left in a kernel |
    | LOAD | offset, mask, counters that it must stay inside | the buffer. It gives zero where the mask is false |
    | REDUCE | body, counters | "sum", "prod", "max" or "min" |
    | DOT | left, right, counters | none: a sum of products that deserves a GEMM template |
    | ATTEND | query, key, value, bias, first, stop, sink, two counters | none: see `kernels.attention` |
    | FOLD | extent, counter, n carries, n first values, n next values | n |
    | ITEM | a fold | which of its results |
    | PAIR | two expressions, to be rewritten as one; none is left in a kernel | |
    | ENCODE, DECODE | a float, or its bits | the name of a narrow float format |
    """

    CONST = auto()
    SYMBOL = auto()
    VAR = auto()
    CARRY = auto()
    POLY = auto()
    PRODUCT = auto()
    READ = auto()
    LOAD = auto()
    REDUCE = auto()
    DOT = auto()
    ATTEND = auto()
    FOLD = auto()
    ITEM = auto()
    PAIR = auto()
    ENCODE = auto()
    DECODE = auto()

    # Choices and conversions
    SELECT = auto()
    CAST = auto()
    BITCAST = auto()

    # Arithmetic. On integers DIV and REM round towards zero; FLOORDIV and MOD round down.
    ADD = auto()
    SUB = auto()
    MUL = auto()
    DIV = auto()
    REM = auto()
    FLOORDIV = auto()
    MOD = auto()
    MIN = auto()
    MAX = auto()

    # Comparisons and bits
    LT = auto()
    LE = auto()
    EQ = auto()
    AND = auto()
    OR = auto()
    XOR = auto()
    SHL = auto()
    SHR = auto()

    # Functions of floats
    NEG = auto()
    ABS = auto()
    FMA = auto()
    POW = auto()
    ATAN2 = auto()
    FLOOR = auto()
    CEIL = auto()
    TRUNC = auto()
    RINT = auto()
    SQRT = auto()
    EXP = auto()
    EXPM1 = auto()
    LOG = auto()
    LOG1P = auto()
    ERF = auto()
    ERFC = auto()
    SIN = auto()
    COS = auto()
    TAN = auto()
    ASIN = auto()
    ACOS = auto()
    ATAN = auto()
    SINH = auto()
    COSH = auto()
    TANH = auto()
    ASINH = auto()
    ACOSH = auto()
    ATANH = auto()

    # The terms of the simplest fraction that rounds to an f32. Only the host works these out, as kernels' arguments.
    NUMERATOR = auto()
    DENOMINATOR = auto()

    # What hardware does with operands that are known to be safe. Only `legalise` makes these.
    QUOT = auto()
    REST = auto()
    RAW_SHL = auto()
    RAW_SHR = auto()
    RAW_CAST = auto()
