"""Turns expressions into instructions, on one value or on a vector of lanes."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import reduce
from typing import NamedTuple

from twinfer.kernels.cpu.code import Code, LlvmValue
from twinfer.kernels.cpu.module import Module
from twinfer.kernels.ir import functions as fn
from twinfer.kernels.ir import indices, polynomials
from twinfer.kernels.ir.expr import FALSE, INDEX, TRUE, Expr, Like, Scalar, fresh_carry
from twinfer.kernels.ir.opcodes import Opcode


class Lanes(NamedTuple):
    """Lanes let a counter take several neighbouring values at once."""

    counter: Expr
    width: int
    first: LlvmValue
    """The counter has this multiple of the width in the first lane, which is always in use."""
    active: LlvmValue | None
    """This mask says which lanes are in use, and is None if all are."""


class Frame(ABC):
    """A frame holds values for some counters and carries, on top of its parent's."""

    def __init__(
        self,
        module: Module,
        parent: Frame | None = None,
        bound: Mapping[Expr, LlvmValue] | None = None,
        lanes: Lanes | None = None,
    ) -> None:
        self.module = module
        self.lanes = lanes
        self._parent = parent
        self.code: Code = module.code
        self._values = dict(bound or {})
        self._bound = frozenset(self._values)
        self._folds: dict[Expr, list[LlvmValue]] = {}

    def bind(self, values: Mapping[Expr, LlvmValue | Like]) -> Frame:
        bound = {name: v if isinstance(v, LlvmValue) else self.value(v) for name, v in values.items()}
        return type(self)(self.module, self, bound, self.lanes)

    def spread(self, counter: Expr, width: int, first: LlvmValue, stop: Like | None = None) -> Frame:
        """Return a frame with the counter across the lanes, of which only those below `stop` are in use."""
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
        body: Callable[[Frame, list[LlvmValue]], Sequence[LlvmValue] | None],
        carried: Sequence[LlvmValue] = (),
    ) -> list[LlvmValue]:
        """Loop over part of a counter's range, `width` lanes at a time. Only its last vector may be ragged.

        The body takes the carried values and returns the next iteration's.
        """
        start, stop = map(fn.as_expr, span)
        if width == 1 or indices.is_multiple(counter.extent, width):
            segments = [(start, stop, False)]
        elif self.module.target.has_masks or counter.extent.high < width:
            segments = [(start, stop, True)]
        else:
            whole = stop // width * width
            segments = [(start, whole, False), (whole, stop, True)]
        for low, high, ragged in segments:
            with self.code.loop(self.value(low), self.value(high), width, carried) as loop:
                inner = self.spread(counter, width, loop.counter, high if ragged else None)
                loop.carried = list(body(inner, loop.carried) or ())
            carried = loop.carried
        return list(carried)

    def name_value(self, value: LlvmValue, scalar: Scalar) -> tuple[Frame, Expr]:
        """Return a frame, and an expression that stands for the value in it."""
        name = fresh_carry("value", scalar)
        return self.bind({name: value}), name

    def value(self, e: Like) -> LlvmValue:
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

    def needs(self, e: Expr) -> list[LlvmValue]:
        """Return the values of the counters and carries that an expression depends on."""
        return [self.value(name) for name in e.free]

    def terms(self, e: Expr) -> list[tuple[LlvmValue, Expr]]:
        """Return the terms of an index, those that change least often first, and the literal last."""
        parts = polynomials.terms(e)
        literal = fn.as_expr(parts.pop((), 0))
        found = []
        for atoms, scale in parts.items():
            factors = sorted([*map(self.value, atoms), self.value(scale)], key=_steadiness)
            found.append((reduce(self.code.mul, factors), indices.from_terms({atoms: scale})))
        return [*sorted(found, key=lambda term: _steadiness(term[0])), (self.value(literal), literal)]

    def _home(self, e: Expr) -> Frame:
        """Return the outermost frame in which an expression has the same value, so that inner ones share the work."""
        frame = self
        while frame._parent is not None and frame._bound.isdisjoint(e.free):
            frame = frame._parent
        return frame

    @abstractmethod
    def _emit(self, e: Expr) -> LlvmValue:
        """Write the instructions for an expression whose value no frame has yet."""


def _steadiness(value: LlvmValue) -> tuple[int, int]:
    return value.width, value.scope.depth
