"""What passes, diff and triage may assume of an op. Each op declares its own, in `Op.traits`."""

import enum


class Trait(enum.Flag):
    NONE = 0

    EXACT = enum.auto()
    """It does no rounding of its own, so given operands have one right answer."""
    MOVES_DATA = enum.auto()
    """It copies elements from place to place, and does no arithmetic on them."""
    SELECTS = enum.auto()
    """Each element of its first output is an element of its first input."""
    REARRANGES = enum.auto()
    """Its output holds each element of its first input once."""
    BOUNDED_BY_INPUT = enum.auto()
    """Its first output is no greater in magnitude than its first input, and is NaN only if that is."""
    GROWS = enum.auto()
    """It can turn moderate values into ones that overflow f16."""
    SUMS = enum.auto()
    """It adds up its first input along some axes."""
    PRODUCT = enum.auto()
    """Each output element is a sum of products of its first two inputs."""
    ALL_DATA = enum.auto()
    """Every input is data. The later inputs of other ops may be settings, such as a scale or an exponent."""
    QUANTISES = enum.auto()
    """It rounds floats to a few levels, and leaves them floats."""
    READS_SHAPE = enum.auto()
    """Its result depends on its input's shape, and not on its values."""
    STATEFUL = enum.auto()
    """It reads or writes a variable that outlives the call."""
    ADDS = enum.auto()
    """It adds or subtracts its inputs, so a constant among them can cancel the others."""
    CONFINES = enum.auto()
    """Its result lies in a range that its settings fix, however large its first input is."""
    SHIFTS = enum.auto()
    """Its second input counts the bits that its first is shifted by."""
    INDEXES = enum.auto()
    """Its second input holds positions in its first: along the attribute `axis`, or else along the first axis."""
    AXIS_IS_LAST_INPUT = enum.auto()
    """The axis that it indexes is given by its last input."""
    INDEXES_BY_TUPLES = enum.auto()
    """Each of its indices is a tuple that addresses several axes, starting after `batch_dims`."""

    COPY = EXACT | MOVES_DATA
    VIEW = COPY | SELECTS | REARRANGES | BOUNDED_BY_INPUT
