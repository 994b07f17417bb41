"""Writes the body of an LLVM function.

An instruction without side effects goes into the outermost loop that defines all its operands, and is
written there only once. That is all the hoisting and sharing that kernels get.
"""

from __future__ import annotations

import itertools
import struct
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

from twinfer.kernels.ir.expr import Scalar


@dataclass(eq=False)
class LlvmScope:
    """A scope is the function's body, or a loop's."""

    depth: int
    lines: list[str] = field(default_factory=list)
    known: dict[str, LlvmValue] = field(default_factory=dict)
    label: str = ""


class LlvmValue(NamedTuple):
    name: str
    element: str
    """Each lane has this LLVM type."""
    width: int
    """The width is 1 if the value is the same in every lane."""
    scope: LlvmScope

    @property
    def type(self) -> str:
        return vector_type(self.element, self.width)

    @property
    def is_literal(self) -> bool:
        return self.name[0] not in "%@"

    def __str__(self) -> str:
        return f"{self.type} {self.name}"


@dataclass
class LlvmLoop:
    counter: LlvmValue
    carried: list[LlvmValue]
    """The body replaces these with the next iteration's. After the loop they are its results."""


def element_type(scalar: Scalar) -> str:
    return {32: "float", 64: "double"}[scalar.bits] if scalar.is_float else f"i{scalar.bits}"


def vector_type(element: str, width: int) -> str:
    return element if width == 1 else f"<{width} x {element}>"


def mangle(element: str, width: int) -> str:
    """Return a type as the names of intrinsics spell it."""
    short = {"float": "f32", "double": "f64", "ptr": "p0"}.get(element, element)
    return short if width == 1 else f"v{width}{short}"


def deepest(scopes: Sequence[LlvmScope]) -> LlvmScope:
    return max(scopes, key=lambda scope: scope.depth)


class Code:
    def __init__(self) -> None:
        self.top = self.here = LlvmScope(0)
        self.declarations: dict[str, None] = {}
        self._numbers = itertools.count()

    def given(self, name: str, element: str, width: int = 1) -> LlvmValue:
        """Return a parameter, a global or a literal."""
        return LlvmValue(name, element, width, self.top)

    def index(self, number: int) -> LlvmValue:
        return self.given(str(number), "i64")

    def literal(self, number: float, scalar: Scalar) -> LlvmValue:
        text = f"0x{struct.pack('>d', number).hex().upper()}" if scalar.is_float else str(int(number))
        return self.given(text, element_type(scalar))

    def sequence(self, numbers: Sequence[int], element: str) -> LlvmValue:
        return self.given(f"<{', '.join(f'{element} {n}' for n in numbers)}>", element, len(numbers))

    def pure(self, text: str, element: str, width: int, *needs: LlvmValue) -> LlvmValue:
        scope = deepest([self.top, *[value.scope for value in needs]])
        value = scope.known.get(text)
        if value is None:
            value = scope.known[text] = LlvmValue(f"%v{next(self._numbers)}", element, width, scope)
            scope.lines.append(text if element == "void" else f"{value.name} = {text}")
        return value

    def effect(self, text: str) -> None:
        self.here.lines.append(text)

    def call_text(self, function: str, result: str, *args: LlvmValue) -> str:
        self.declarations[f"declare {result} @{function}({', '.join(arg.type for arg in args)})"] = None
        return f"call {result} @{function}({', '.join(map(str, args))})"

    def call(
        self, function: str, element: str, width: int, *args: LlvmValue, after: Sequence[LlvmValue] = ()
    ) -> LlvmValue:
        return self.pure(self.call_text(function, vector_type(element, width), *args), element, width, *args, *after)

    def intrinsic(self, name: str, *args: LlvmValue) -> LlvmValue:
        """Call an intrinsic that works lane by lane, on operands of its result's type."""
        first, *rest = self.alike(*args)
        return self.call(f"llvm.{name}.{mangle(first.element, first.width)}", first.element, first.width, first, *rest)

    def spread(self, value: LlvmValue, width: int) -> LlvmValue:
        if value.width == width:
            return value
        if value.is_literal:
            return self.given(f"splat ({value})", value.element, width)
        first = self.inserted(self.given("poison", value.element, width), value, 0)
        return self.shuffled(first, first, [0] * width)

    def alike(self, *values: LlvmValue) -> list[LlvmValue]:
        width = max(value.width for value in values)
        return [self.spread(value, width) for value in values]

    def inserted(self, vector: LlvmValue, value: LlvmValue, lane: int) -> LlvmValue:
        return self.pure(f"insertelement {vector}, {value}, i32 {lane}", vector.element, vector.width, vector, value)

    def lane(self, vector: LlvmValue, lane: int) -> LlvmValue:
        if vector.width == 1:
            return vector
        return self.pure(f"extractelement {vector}, i32 {lane}", vector.element, 1, vector)

    def shuffled(self, a: LlvmValue, b: LlvmValue, lanes: Sequence[int]) -> LlvmValue:
        return self.pure(f"shufflevector {a}, {b}, {self.sequence(lanes, 'i32')}", a.element, len(lanes), a, b)

    def transposed(self, rows: Sequence[LlvmValue]) -> list[LlvmValue]:
        """Transpose a square by interleaving the first half of its rows with the second, log n times over."""
        size, half = len(rows), len(rows) // 2
        orders = [[start + n // 2 + n % 2 * size for n in range(size)] for start in (0, half)]
        square = [self.spread(row, size) for row in rows]
        for _ in range(size.bit_length() - 1):
            square = [self.shuffled(square[n], square[n + half], order) for n in range(half) for order in orders]
        return square

    def binary(self, instruction: str, a: LlvmValue, b: LlvmValue) -> LlvmValue:
        a, b = self.alike(a, b)
        element = "i1" if instruction.startswith(("icmp", "fcmp")) else a.element
        return self.pure(f"{instruction} {a}, {b.name}", element, a.width, a, b)

    def add(self, a: LlvmValue, b: LlvmValue) -> LlvmValue:
        return a if b.name == "0" else b if a.name == "0" else self.binary("add", a, b)

    def mul(self, a: LlvmValue, b: LlvmValue) -> LlvmValue:
        return a if b.name == "1" else b if a.name == "1" else self.binary("mul", a, b)

    def both(self, a: LlvmValue | None, b: LlvmValue | None) -> LlvmValue | None:
        """Return the conjunction of two masks, where None is true everywhere."""
        return a if b is None else b if a is None else self.binary("and", a, b)

    def in_any_lane(self, mask: LlvmValue) -> LlvmValue:
        return (
            mask if mask.width == 1 else self.call(f"llvm.vector.reduce.or.{mangle('i1', mask.width)}", "i1", 1, mask)
        )

    def convert(self, instruction: str, value: LlvmValue, element: str) -> LlvmValue:
        return self.pure(f"{instruction} {value} to {vector_type(element, value.width)}", element, value.width, value)

    def select(self, test: LlvmValue, a: LlvmValue, b: LlvmValue) -> LlvmValue:
        width = max(test.width, a.width, b.width)
        a, b = self.spread(a, width), self.spread(b, width)
        return self.pure(f"select {test}, {a}, {b}", a.element, width, test, a, b)

    def advanced(self, pointer: LlvmValue, element: str, count: LlvmValue) -> LlvmValue:
        if count.name == "0":
            return pointer
        return self.pure(f"getelementptr {element}, {pointer}, {count}", "ptr", count.width, pointer, count)

    @contextmanager
    def within(self, scope: LlvmScope) -> Iterator[None]:
        """Write loops and effects into this scope, ahead of whichever of its loops is still open."""
        outer, self.here = self.here, scope
        yield
        self.here = outer

    def break_unless(self, test: LlvmValue) -> None:
        """Leave the innermost loop, which must carry no values."""
        onward = f"onward{next(self._numbers)}"
        self.here.lines += [f"br {test}, label %{onward}, label %{self.here.label}.exit", f"{onward}:"]

    def only_if(self, test: LlvmValue) -> AbstractContextManager[LlvmLoop]:
        return self.loop(self.index(0), self.convert("zext", test, "i64"))

    @contextmanager
    def loop(
        self, start: LlvmValue, stop: LlvmValue, step: int = 1, carried: Sequence[LlvmValue] = ()
    ) -> Iterator[LlvmLoop]:
        label = f"loop{next(self._numbers)}"
        body = LlvmScope(self.here.depth + 1, label=label)
        counter = LlvmValue(f"%{label}.i", "i64", 1, body)
        inside = [first._replace(name=f"%{label}.c{n}", scope=body) for n, first in enumerate(carried)]
        loop = LlvmLoop(counter, list(inside))
        with self.within(body):
            yield loop
        following = [self.spread(new, old.width) for new, old in zip(loop.carried, carried, strict=True)]
        loop.carried = [first._replace(name=f"%{label}.r{n}", scope=self.here) for n, first in enumerate(carried)]

        def joins(values: Sequence[LlvmValue]) -> list[str]:
            return [
                f"{value.name} = phi {value.type} [{first.name}, %{label}.guard], [{new.name}, %{label}.latch]"
                for value, first, new in zip(values, carried, following, strict=True)
            ]

        self.here.lines += [
            f"br label %{label}.guard",
            f"{label}.guard:",
            f"%{label}.any = icmp slt {start}, {stop.name}",
            f"br i1 %{label}.any, label %{label}, label %{label}.exit",
            f"{label}:",
            f"  {counter.name} = phi i64 [{start.name}, %{label}.guard], [%{label}.next, %{label}.latch]",
            *[f"  {line}" for line in (*joins(inside), *body.lines, f"br label %{label}.latch")],
            f"{label}.latch:",
            f"  %{label}.next = add nsw {counter}, {step}",
            f"  %{label}.more = icmp slt i64 %{label}.next, {stop.name}",
            f"  br i1 %{label}.more, label %{label}, label %{label}.exit",
            f"{label}.exit:",
            *joins(loop.carried),
        ]
