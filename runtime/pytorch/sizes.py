"""Turns PyTorch's symbolic numbers into layers that compute them in each call."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import reduce
from itertools import groupby
from typing import Any

import sympy
import torch

from twinfer.runtime.dtypes import DType
from twinfer.runtime.graph import Value
from twinfer.runtime.pytorch.layers import Layers

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)

_FOLDED = {
    "Add": "Add",
    "Mul": "Multiply",
    "Max": "Maximum",
    "Min": "Minimum",
    "And": "LogicalAnd",
    "Or": "LogicalOr",
    "Pow": "Power",
    "PowByNatural": "Power",
    "Mod": "FloorMod",
    "PythonMod": "FloorMod",
    "FloorDiv": "Divide",
    "CleanDiv": "Divide",
    "Equality": "Equal",
    "Unequality": "NotEqual",
    "StrictLessThan": "Less",
    "LessThan": "LessEqual",
    "StrictGreaterThan": "Greater",
    "GreaterThan": "GreaterEqual",
    "BitwiseFn_bitwise_and": "BitwiseAnd",
    "BitwiseFn_bitwise_or": "BitwiseOr",
}
_REAL = {
    "FloatTrueDiv": "Divide",
    "IntTrueDiv": "Divide",
    "FloatPow": "Power",
    **{f"OpaqueUnaryFn_{name.lower()}": name for name in ("Sqrt", "Exp", "Log", "Sin", "Cos", "Tan", "Tanh")},
}
_UNARY = {"Abs": "Abs", "Not": "LogicalNot"}
_TO_WHOLE = {
    "FloorToInt": "Floor",
    "floor": "Floor",
    "CeilToInt": "Ceiling",
    "ceiling": "Ceiling",
    "RoundToInt": "Round",
    "TruncToInt": None,
}


def get_fixed(number: Any) -> Any:
    """Return a number as Python holds it, or None if it varies between calls. This adds no guard."""
    if not isinstance(number, SYMBOLIC):
        return number
    expression = number.node.expr
    return None if expression.free_symbols else number.node.pytype(expression)


def is_fixed(*numbers: Any) -> bool:
    return all(get_fixed(number) is not None for number in numbers)


def is_same(a: Any, b: Any) -> bool:
    """Tell whether two sizes are equal in every call. This adds no guard."""
    return bool(_get_expression(a) == _get_expression(b))


def make_size(beside: torch.Tensor) -> Any:
    """Return a new size that depends on the data, among the symbols of a fake tensor."""
    size = beside.fake_mode.shape_env.create_unbacked_symint()
    torch._check(size >= 0)
    return size


def _get_expression(number: Any) -> Any:
    return number.node.expr if isinstance(number, SYMBOLIC) else number


class Sizes:
    def __init__(self, layers: Layers) -> None:
        self._layers = layers
        self._known: dict[Any, Callable[[], Value]] = {}

    def learn(self, number: Any, find: Callable[[], Value]) -> None:
        """Note how to find a number as a scalar, unless its symbols are known already."""
        if is_fixed(number) or (expression := number.node.expr) in self._known:
            return
        unknown = [symbol for symbol in expression.free_symbols if symbol not in self._known]
        if not unknown:
            return
        self._known[expression] = find
        if expression.is_Symbol or len(unknown) > 1:
            return
        layers, (symbol,) = self._layers, unknown
        if isinstance(number, torch.SymBool):  # PyTorch holds it as a symbol that is 0 or 1
            self._known[symbol] = lambda: layers.convert(find(), DType.i64)
            return
        offset, term = expression.as_independent(symbol, as_Add=True)
        if (slope := term / symbol).is_Integer:
            self._known[symbol] = lambda: layers.apply(
                "Divide", layers.apply("Subtract", find(), self._compute(offset)), self._compute(slope)
            )

    def knows(self, number: Any) -> bool:
        return is_fixed(number) or number.node.expr.free_symbols <= self._known.keys()

    def learn_shape(self, shape: Sequence[Any], value: Value) -> None:
        def find(axis: int) -> Callable[[], Value]:
            return lambda: self.measure(value, axis)

        for axis, size in enumerate(shape):
            self.learn(size, find(axis))

    def measure(self, value: Value, axis: int) -> Value:
        layers = self._layers
        return layers.apply("Gather", layers.apply("ShapeOf", value), layers.constant(axis), layers.constant(0))

    def compute(self, number: Any, dtype: DType = DType.i64) -> Value:
        """Return a number, symbolic or not, as a scalar."""
        if is_fixed(number):
            return self._layers.constant(get_fixed(number), dtype)
        return self._layers.convert(self._compute(number.node.expr), dtype)

    def compute_list(self, numbers: Sequence[Any]) -> Value:
        layers, parts = self._layers, []
        for fixed, run in groupby(numbers, is_fixed):
            if fixed:
                parts.append(layers.constant([get_fixed(number) for number in run]))
            else:
                parts.extend(layers.apply("Unsqueeze", self.compute(number), layers.constant([0])) for number in run)
        return layers.apply("Concat", *parts) if len(parts) > 1 else parts[0] if parts else layers.constant([])

    def _compute(self, expression: Any) -> Value:
        layers, kind = self._layers, type(expression).__name__
        if expression in self._known:
            return self._known[expression]()
        if expression in (sympy.true, sympy.false):
            return layers.constant(bool(expression), DType.boolean)
        if expression.is_Integer:
            return layers.constant(int(expression))
        if expression.is_Number:
            return layers.constant(float(expression), DType.f64)
        if kind == "Piecewise":
            *cases, (result, _) = [(self._compute(value), self._compute(test)) for value, test in expression.args]
            for value, test in reversed(cases):
                result = layers.apply("Select", test, *self._unify([value, result]))
            return result
        operands = [self._compute(argument) for argument in expression.args]
        if kind in _FOLDED:
            return reduce(lambda a, b: layers.apply(_FOLDED[kind], a, b), self._unify(operands))
        if kind in _REAL:
            return layers.apply(_REAL[kind], *(layers.convert(x, DType.f64) for x in operands))
        if kind in _UNARY:
            return layers.apply(_UNARY[kind], *operands)
        if kind in _TO_WHOLE:
            rounding = _TO_WHOLE[kind]
            return layers.convert(layers.apply(rounding, *operands) if rounding else operands[0], DType.i64)
        if kind in ("ToFloat", "Identity"):
            return layers.convert(operands[0], DType.f64) if kind == "ToFloat" else operands[0]
        raise layers.refuse(f"the size {expression} cannot be computed from the inputs")

    def _unify(self, operands: list[Value]) -> list[Value]:
        is_real = any(x.dtype.is_float for x in operands)
        return [self._layers.convert(x, DType.f64) for x in operands] if is_real else operands
