"""What an op definition consists of. docs/adding-an-op.md walks through one."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import TYPE_CHECKING, Any, ClassVar, Protocol, TypeVar, dataclass_transform

import numpy as np

from twinfer.kernels.ir.expr import F32, const
from twinfer.kernels.ir.functions import to_fraction
from twinfer.runtime.choices import Choices
from twinfer.runtime.dtypes import FLOATS, DType
from twinfer.runtime.errors import OperandError
from twinfer.runtime.shapes import Dim, Shape, require, volume
from twinfer.runtime.traits import Trait


class Operand:
    """An Operand is an input as a shape rule sees it. Its sizes may be symbolic."""

    dtype: DType
    shape: Shape

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> Dim:
        return volume(self.shape)

    def array(self) -> np.ndarray:
        """Return the operand's values. A compiled program then serves only calls in which they are the same."""
        raise NotImplementedError

    def ints(self) -> list[Dim]:
        """Return the operand's values in row-major order as sizes, which may change between calls without a compile."""
        whole = DType.i64.cast(self.array()) if self.dtype.is_float else self.array()
        return [int(value) for value in whole.flat]

    def fractions(self) -> list[tuple[Dim, Dim]]:
        """Return each value as `functions.to_fraction` does, in sizes that may change without a compile."""
        terms = (to_fraction(const(value, F32)) for value in DType.f32.cast(self.array()).flat)
        return [(up.value, down.value) for up, down in terms]

    def item(self) -> Dim:
        """Return the one value of the operand as a size."""
        require(self.size == 1, f"expected one value, got shape {list(self.shape)}")
        return self.ints()[0]


class Held(Protocol):
    """A Held is a tensor, wherever its device keeps it."""

    @property
    def dtype(self) -> DType: ...

    @property
    def shape(self) -> tuple[int, ...]: ...

    def array(self) -> np.ndarray:
        """Fetch the tensor's values from the device. They must not be changed."""


@dataclass(frozen=True, kw_only=True)
class Op:
    """An Op is an operation with its attributes. Each dataclass field is read from the layer's XML by its annotation.

    A definition gives these methods, each taking one parameter for each of the op's inputs; optional
    inputs default to None. An op with one output returns one result, and any other a list of them.

    - `dtypes(*input types)`: the output types. By default, the first input's.
    - `shapes(*Operand)`: the output shapes, as tuples. A size that depends on the data is None.
    - `reference(*arrays)`: the outputs, in NumPy, as the specification reads. Floats arrive as f64,
      and results are rounded to the declared types afterwards.
    - `lower(builder, *Tensor)`: the outputs, as kernels. It is not called if every output is empty,
      and its results are rounded likewise.
    - `drive(machine, *Held)`: in place of `lower`, for an op that the host must steer: control flow,
      state, or a size that depends on the data. REF uses it too, if there is no `reference`.

    With neither `lower` nor `drive`, every device runs the reference and counts a fallback.
    """

    version: int = 0
    """This is the op's own version, as in the specification. Left out, it is the definition's newest."""

    type_name: ClassVar[str]
    versions: ClassVar[tuple[int, ...]] = (1,)
    types: ClassVar[Sequence[DType]] = FLOATS
    """The op's samples are run in these element types."""
    samples: ClassVar[Sequence[Any]] = ()
    """Each sample is a `twinfer.runtime.ops.samples.Sample`."""
    traits: ClassVar[Trait] = Trait.NONE
    """The traits say what passes, diff and triage may assume of the op."""
    promoted_inputs: ClassVar[Sequence[int]] = ()
    """These inputs may each be of any type. If `dtypes` refuses them, they are converted to one type that holds them
    all, and every output that would be of that type is converted to the type of the first of them."""
    cast_inputs: ClassVar[Sequence[tuple[int, DType]]] = ()
    """These inputs are indices or flags that a file may give in another kind of type. If `dtypes` refuses them, each
    is converted to the type that stands beside its position."""
    widens: ClassVar[bool] = True
    """False hands floats to the reference in their own type, as suits an op that only moves them."""
    foldable: ClassVar[bool] = True
    """False keeps the op from being computed once at compile time, even on constant inputs."""
    is_private: ClassVar[bool] = False
    """True marks an op that only a pass makes. A dump shows it under an opset of its own, which no reader takes."""
    choices: ClassVar[Choices] = ()
    """This tells users, in a sentence or two, what twinfer does where the specification is silent or OpenVINO departs
    from it. A Choice is quoted only for the cases that meet its condition."""

    if TYPE_CHECKING:
        dtypes: ClassVar[Any]
        shapes: ClassVar[Any]
        reference: ClassVar[Any]
        lower: ClassVar[Any]
        drive: ClassVar[Any]
    else:
        reference = lower = drive = None

        def dtypes(self, first, *rest):
            return first

    def __init_subclass__(cls) -> None:
        cls.type_name = cls.__name__

    def __post_init__(self) -> None:
        if not self.version:
            object.__setattr__(self, "version", self.versions[-1])
        self.validate()

    @classmethod
    def list_file_defaults(cls, version: int, input_count: int) -> dict[str, Any]:
        """Return the values that OpenVINO gives to omitted attributes, where they are not the fields' defaults."""
        return {}

    def validate(self) -> None:
        """Refuse attributes that no operands could suit, with `require`."""

    def checked_dtypes(self, inputs: Sequence[DType]) -> tuple[DType, ...]:
        """Return the output types, after checking the number of the inputs and their types."""
        fewest, most = _count_inputs(type(self).shapes)
        expected = str(fewest) if fewest == most else f"{fewest} or more" if most is None else f"{fewest} to {most}"
        require(
            fewest <= len(inputs) <= (len(inputs) if most is None else most),
            f"takes {expected} inputs, not {len(inputs)}",
        )
        computed = self.choose_operand_types(inputs)
        outputs = as_list(self.dtypes(*computed))
        if computed == tuple(inputs) or not self.promoted_inputs:
            return tuple(outputs)
        first = self.promoted_inputs[0]
        # An output follows the promoted inputs if its type changes with theirs.
        other = DType.f32 if computed[first] is DType.f64 else DType.f64
        changed = as_list(self.dtypes(*self._promote(computed, other)))
        return tuple(own if own is then else inputs[first] for own, then in zip(outputs, changed, strict=True))

    def choose_operand_types(self, inputs: Sequence[DType]) -> tuple[DType, ...]:
        """Return the types that the op's other methods are given. The "coerce" pass converts the operands to them."""
        given = tuple(inputs)
        if not (self.promoted_inputs or self.cast_inputs) or DType.string in given:
            return given
        targets = dict(self.cast_inputs)
        cast = tuple(own if _is_alike(own, targets.get(n, own)) else targets[n] for n, own in enumerate(given))
        promoted = [given[n] for n in self.promoted_inputs if n < len(given)]
        candidates = [given, cast, *(self._promote(cast, common) for common in _list_common_types(promoted))]
        return next((candidate for candidate in candidates if self._takes(candidate)), candidates[-1])

    def _promote(self, dtypes: Sequence[DType], common: DType) -> tuple[DType, ...]:
        return tuple(common if n in self.promoted_inputs else dtype for n, dtype in enumerate(dtypes))

    def _takes(self, dtypes: Sequence[DType]) -> bool:
        try:
            self.dtypes(*dtypes)
        except OperandError:
            return False
        return True


T = TypeVar("T", bound=type[Op])

DEFINITIONS: dict[str, dict[int, type[Op]]] = {}
"""This holds the definitions imported so far, by type in lower case and by version. `ops.registry` imports them all."""


@dataclass_transform(kw_only_default=True, frozen_default=True, field_specifiers=(field,))
def op(*versions: int, name: str | None = None) -> Callable[[T], T]:
    """Make a class the definition of these versions of the op type that it is named after.

    Without versions it is a base or an internal op: a dataclass that no file can name.
    """

    def define(definition: T) -> T:
        if not _inherits_every_field(definition):  # making a dataclass takes half a millisecond of every start
            dataclass(frozen=True, kw_only=True)(definition)
        definition.type_name = name or definition.__name__
        if versions:
            definition.versions = versions
            DEFINITIONS.setdefault(definition.type_name.lower(), {}).update(dict.fromkeys(versions, definition))
        return definition

    return define


def _inherits_every_field(definition: type[Op]) -> bool:
    """Say whether a class adds no field and merges none from several bases, so that its parent's methods serve it."""
    return not inspect.get_annotations(definition) and all(len(each.__bases__) <= 1 for each in definition.__mro__)


def as_list(results: Any) -> list[Any]:
    """Return the result of one of an op's methods as a list with an entry for each output."""
    return results if isinstance(results, list) else [results]


def common_type(*dtypes: DType | None, among: Sequence[DType] | None = None) -> DType:
    """Return the one type that these operands must share. Absent optional inputs are skipped."""
    first, *rest = (dtype for dtype in dtypes if dtype is not None)
    for other in rest:
        require(other is first, f"operand types differ: {first} and {other}")
    require(among is None or first in among, f"does not take {first}; it takes {', '.join(map(str, among or ()))}")
    return first


def require_integers(**operands: DType | None) -> None:
    for name, dtype in operands.items():
        require(dtype is None or dtype.is_integer, f"{name} must be of an integer type, not {dtype}")


def _is_alike(a: DType, b: DType) -> bool:
    return (a.is_integer, a.is_float) == (b.is_integer, b.is_float)


def _list_common_types(dtypes: Sequence[DType]) -> list[DType]:
    """Return the types that operands of these types may all be computed in, the most exact first."""
    needs_double = any(dtype is DType.f64 or (dtype.is_integer and dtype.bits > 16) for dtype in dtypes)
    real = DType.f64 if needs_double else DType.f32
    if any(dtype.is_float for dtype in dtypes):
        return [real]
    return [DType.i64 if any(dtype.kind == "signed" for dtype in dtypes) else DType.u64, real]


@cache
def _count_inputs(shape_rule: Callable[..., Any]) -> tuple[int, int | None]:
    parameters = list(inspect.signature(shape_rule).parameters.values())[1:]
    named = [p for p in parameters if p.kind is not p.VAR_POSITIONAL]
    return sum(p.default is p.empty for p in named), len(named) if len(named) == len(parameters) else None
