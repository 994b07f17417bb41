"""A definition is a frozen dataclass, whether it has fields of its own or only inherits them."""

from dataclasses import FrozenInstanceError, replace

import pytest

from twinfer.runtime.op import Op, op


@op()
class Along(Op):
    axis: int = 0


@op()
class Scaled(Op):
    scale: float = 1.0


def test_a_definition_with_no_field_of_its_own_is_still_a_type_of_its_own():
    @op()
    class Child(Along):
        pass

    child = Child(axis=2)
    assert replace(child, axis=3) == Child(axis=3) != child
    assert len({child, Child(axis=2), Along(axis=2)}) == 2
    assert repr(child).endswith("Child(version=1, axis=2)")
    with pytest.raises(FrozenInstanceError):
        child.axis = 1


def test_a_definition_has_the_fields_of_all_its_bases():
    class Both(Along, Scaled):
        pass

    @op()
    class Child(Both):
        pass

    assert vars(Child(axis=2, scale=0.5)) == {"version": 1, "axis": 2, "scale": 0.5}
    assert Child(scale=0.5) != Child(scale=2.0)
