"""Einstein summation."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

import numpy as np

from twinfer.kernels.ir.expr import Expr
from twinfer.runtime.choices import WRAPS
from twinfer.runtime.dtypes import NUMBERS, DType
from twinfer.runtime.lowering.builder import Builder
from twinfer.runtime.lowering.tensors import Index, Tensor
from twinfer.runtime.op import Op, Operand, common_type, op
from twinfer.runtime.ops.elementwise.base import ANY_NUMBER, AT_THE_LIMITS
from twinfer.runtime.ops.samples import F32_ONLY, Sample, normal, wide
from twinfer.runtime.shapes import Dim, Shape, broadcast, require, same
from twinfer.runtime.traits import Trait

Labels = tuple[int, ...]

_SUBSCRIPT = re.compile(r"[A-Za-z]*(\.\.\.[A-Za-z]*)?")
_MOST_LABELS = 52


class _Term(NamedTuple):
    tensor: Tensor
    labels: Labels

    def at(self, position: dict[int, Expr]) -> Expr:
        """Read the term's element at a position. A label that occurs twice in the term takes a diagonal."""
        return self.tensor.at(*(position[label] for label in self.labels))


@op(7)
class Einsum(Op):
    equation: str

    traits = Trait.ALL_DATA
    types = NUMBERS
    choices = WRAPS

    def validate(self) -> None:
        inputs, output = self._parse_subscripts()
        is_sound = all(_SUBSCRIPT.fullmatch(subscript) for subscript in (*inputs, output))
        require(is_sound, "each subscript of the equation must be letters, with at most one ellipsis")
        for letter in output.replace(".", ""):
            require(output.count(letter) == 1, f"the equation's output has the label {letter} twice")
            require(any(letter in subscript for subscript in inputs), f"no input has the output's label {letter}")

    def dtypes(self, *operands: DType) -> DType:
        expected = len(self._parse_subscripts()[0])
        require(len(operands) == expected, f"the equation has {expected} inputs, but the layer has {len(operands)}")
        return common_type(*operands, among=ANY_NUMBER)

    def shapes(self, first: Operand, *rest: Operand) -> Shape:
        inputs, output = self._number_labels([x.rank for x in (first, *rest)])
        sizes = _find_label_sizes((first, *rest), inputs)
        return tuple(sizes[label] for label in output)

    def reference(self, *operands: np.ndarray) -> np.ndarray:
        inputs, output = self._number_labels([x.ndim for x in operands])
        arguments = [part for x, labels in zip(operands, inputs, strict=True) for part in (x, labels)]
        return np.einsum(*arguments, output, optimize=len(operands) > 1)

    def lower(self, k: Builder, *operands: Tensor) -> Tensor:
        inputs, output = self._number_labels([x.rank for x in operands])
        sizes, terms = _find_label_sizes(operands, inputs), []
        for n, (x, labels) in enumerate(zip(operands, inputs, strict=True)):
            spread = _Term(k.broadcast(x, [sizes[label] for label in labels]), labels)
            terms.append(_contract(k, sizes, [spread], {*output}.union(*inputs[:n], *inputs[n + 1 :])))
        result = terms[0]
        for n, term in enumerate(terms[1:], 2):
            result = _contract(k, sizes, [result, term], {*output}.union(*inputs[n:]))
        return k.transpose(result.tensor, [result.labels.index(label) for label in output])

    def _parse_subscripts(self) -> tuple[list[str], str]:
        left, arrow, output = self.equation.replace(" ", "").partition("->")
        if not arrow:
            output = "..." + "".join(sorted(letter for letter in set(left) - {",", "."} if left.count(letter) == 1))
        return left.split(","), output

    def _number_labels(self, ranks: Sequence[int]) -> tuple[list[Labels], Labels]:
        """Return the subscripts with a number for each axis, those under an ellipsis too."""
        inputs, output = self._parse_subscripts()
        hidden = [rank - len(subscript.replace(".", "")) for subscript, rank in zip(inputs, ranks, strict=True)]
        for n, (subscript, count) in enumerate(zip(inputs, hidden, strict=True)):
            require(count == 0 or (count > 0 and "." in subscript), f"input {n}'s subscript does not fit its rank")
        letters, most = sorted(set("".join(inputs)) - {"."}), max(hidden)
        require(len(letters) + most <= _MOST_LABELS, f"the equation covers more than {_MOST_LABELS} different axes")

        def number_axes(subscript: str, count: int) -> Labels:
            before, dots, after = subscript.partition("...")
            head, tail = ([most + letters.index(letter) for letter in part] for part in (before, after))
            return (*head, *range(most - count if dots else most, most), *tail)

        return list(map(number_axes, inputs, hidden)), number_axes(output, most)

    samples = (
        Sample(normal(2, 5, 3), normal(2, 3, 19), equation="bij,bjk->bik"),
        Sample(normal(2, 3, 4), normal(2, 7, 1), normal(2, 4, 7), equation="ab...,ac...,ade->...bc", types=F32_ONLY),
        Sample(normal(2, 1, 4, 3), normal(3, 5, 2, 1), equation="a...b,b...->a...", types=F32_ONLY),
        Sample(normal(2, 4, 5, 4), equation="ijkj->ji", types=F32_ONLY),
        Sample(
            normal(2, 3, 3, 4), normal(4, 5), equation="dbbc, cA", types=F32_ONLY, differs="it keeps a repeated label"
        ),
        Sample(normal(3, 1), normal(1, 4), normal(), equation="ij,ij,->ji", types=F32_ONLY),
        Sample(normal(2, 3, 4), equation="...i->i", types=F32_ONLY),
        Sample(normal(3, 0), normal(0, 2), equation="ij,jk", types=F32_ONLY),
        Sample(wide(9), wide(9), equation="i,i", types=[DType.i64, DType.u8], differs=AT_THE_LIMITS),
    )


def _find_label_sizes(operands: Sequence[Operand], inputs: Sequence[Labels]) -> dict[int, Dim]:
    sizes: dict[int, Dim] = {}
    for x, labels in zip(operands, inputs, strict=True):
        own: dict[int, Dim] = {}
        for label, dim in zip(labels, x.shape, strict=True):
            own[label] = same(own.get(label, dim), dim, "the sizes of one input's axes with one label")
        sizes.update({label: broadcast([sizes.get(label, 1)], [dim])[0] for label, dim in own.items()})
    return sizes


def _contract(k: Builder, sizes: dict[int, Dim], terms: Sequence[_Term], needed: Collection[int]) -> _Term:
    """Sum one term, or the product of two, over each label that is not needed later."""
    labels = dict.fromkeys(label for term in terms for label in term.labels)
    kept, dropped = (tuple(label for label in labels if (label in needed) == stays) for stays in (True, False))
    extents = [sizes[label] for label in dropped]

    def element(i: Index) -> Expr:
        def reader(term: _Term) -> Callable[[Index], Expr]:
            return lambda r: term.at(dict(zip(kept + dropped, i + r, strict=True)))

        readers = list(map(reader, terms))
        return k.dot(extents, *readers) if len(terms) == 2 else k.reduce("sum", extents, *readers)

    return _Term(k.map([sizes[label] for label in kept], element), kept)
