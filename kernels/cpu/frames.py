"""Turns expressions into instructions, on one value or on a vector of lanes."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import reduce
from typing import NamedTuple

from twinfer.kernels.cpu.code import Code, Value
from twinfer.kernels.cpu.module import Module
from twinfer.kernels.ir import functions as fn
from twinfer.kernels.ir import indices, polynomials
from twinfer.kernels.ir.expr import FALSE, INDEX, TRUE, Expr, Like, Scalar, fresh_carry
from twinfer.kernels.ir.opcodes import Opcode


class Lanes(NamedTuple):
    """A counter that takes several neighbouring values at once."""

    counter: Expr
    width: int
    first: Value
    """Its value in the first lane, which is always in use. A multiple of the width."""
    active: Value | None
    """Which lanes are in use, unless all are."""


class Frame(ABC):
    """Values for some counters and carries, on top of its parent's."""

    def __init__(
        self,
        module: Module,
        parent: Frame | None = None,
        bound: Mapping[Expr, Value] | None = None,
        lanes: Lanes | None = None,
    ) -> None:
        self.module, self.lanes, self._parent = module, lanes, parent
        self.code: Code = module.code
        self._values = dict(bound or {})
        self._bound = frozenset(self._values)
        self._folds: dict[Expr, list[Value]] = {}

    def bind(self, values: Mapping[Expr, Value | Like]) -> Frame:
        bound = {name: v if isinstance(v, Value) else self.value(v) for name, v in values.items()}
        return type(self)(self.module, self, bound, self.lanes)

    def spread(self, counter: Expr, width: int, first: Value, stop: Like | None = None) -> Frame:
        """With the counter running across the lanes, of which only those below `stop` are in use."""
        if width == 1:
            return self.bind({counter: first})
        code, active = self.code, None
        if stop is not None:
            left = code.intrinsic("smin", code.binary("sub", self.value(stop), first), code.index(width))
            active = code.binary("icmp slt", code.sequence(range(width), "i32"), code.convert("trunc", left, "i32"))
        each = code.binary("add", first, code.sequence(range(width), "i64"))
        return type(self)(self.module, self, {counter: each}, Lanes(counter, width, first, active))

    @contextmanager
    def loop(self, counter: Expr, start: Like = 0, stop: Like | None = None, step: int = 1) -> Iterator[Frame]:
        with self.code.loop(self.value(start), self.value(counter.extent if stop is None else stop), step) as loop:
            yield self.bind({counter: loop.counter})

    def when(self, test: Expr, body: Callable[[Frame], None]) -> None:
        if test is TRUE:
            body(self)
        elif test is not FALSE:
            with self.code.only_if(self.value(test)):
                body(self)

    def sweep(
        self,
        counter: Expr,
        span: tuple[Like, Like],
        width: int,
        body: Callable[[Frame, list[Value]], Sequence[Value] | None],
        carried: Sequence[Value] = (),
    ) -> list[Value]:
        """Loop over part of a counter's range, `width` lanes at a time. Only its last vector may be ragged.

        The body takes the carried values and gives the next trip's.
        """
        start, stop = map(fn.as_expr, span)
        if width == 1 or indices.is_multiple(counter.extent, width):
            stretches = [(start, stop, False)]
        elif self.module.target.has_masks or counter.extent.high < width:
            stretches = [(start, stop, True)]
        else:
            whole = stop // width * width
            stretches = [(start, whole, False), (whole, stop, True)]
        for low, high, ragged in stretches:
            with self.code.loop(self.value(low), self.value(high), width, carried) as loop:
                inner = self.spread(counter, width, loop.counter, high if ragged else None)
                loop.carried = list(body(inner, loop.carried) or ())
            carried = loop.carried
        return list(carried)

    def named(self, value: Value, scalar: Scalar) -> tuple[Frame, Expr]:
        """An expression that stands for a value, and the frame in which it does."""
        name = fresh_carry("value", scalar)
        return self.bind({name: value}), name

    def value(self, e: Like) -> Value:
        wanted = fn.as_expr(e)
        pending = [wanted]  # a long chain of fused ops would overflow Python's own stack
        while pending:
            part = pending[-1]
            home = self._home(part)
            if part not in home._values:
                operands = (
                    () if part.type is INDEX or part.op in (Opcode.LOAD, Opcode.REDUCE, Opcode.ITEM) else part.args
                )
                if missing := [arg for arg in operands if arg not in home._home(arg)._values]:
                    pending += reversed(missing)
                    continue
                home._values[part] = home._emit(part)
            pending.pop()
        return self._home(wanted)._values[wanted]

    def needs(self, e: Expr) -> list[Value]:
        """The values of the counters and carries that it depends on."""
        return [self.value(name) for name in e.free]

    def terms(self, e: Expr) -> list[tuple[Value, Expr]]:
        """The parts of an index that add up to it, those that change least often first, and the literal last."""
        parts = polynomials.terms(e)
        literal = fn.as_expr(parts.pop((), 0))
        found = []
        for atoms, scale in parts.items():
            factors = sorted([*map(self.value, atoms), self.value(scale)], key=_steadiness)
            found.append((reduce(self.code.mul, factors), indices.from_terms({atoms: scale})))
        return [*sorted(found, key=lambda term: _steadiness(term[0])), (self.value(literal), literal)]

    def _home(self, e: Expr) -> Frame:
        """The outermost frame in which it has the same value, so that inner ones share the work."""
        frame = self
        while frame._parent is not None and frame._bound.isdisjoint(e.free):
            frame = frame._parent
        return frame

    @abstractmethod
    def _emit(self, e: Expr) -> Value:
        """Write the instructions for an expression whose value no frame has yet."""


def _steadiness(value: Value) -> tuple[int, int]:
    return value.width, value.scope.depth
