"""Simplified index arithmetic must give what Python's integers give."""

import itertools
import operator

from hypothesis import given, settings
from hypothesis import strategies as st

from twinfer.kernels.ir import functions as fn
from twinfer.kernels.ir import indices
from twinfer.kernels.ir.evaluate import evaluate
from twinfer.kernels.ir.expr import const, symbol, var

S, T = symbol(0, 1), symbol(1, 1)
I, J, K = var(0, S), var(1, const(6)), var(2, S * T)  # noqa: E741
LEAVES = {"s": S, "t": T, "i": I, "j": J, "k": K}
DIVISORS = st.sampled_from([2, 3, 4, 6, 12, -2, "s", "t", (operator.mul, "s", 2), (operator.add, "s", 1)])


def smaller(a, b):
    return min(a, b) if isinstance(a, int) else fn.minimum(a, b)


def step(a, b):
    return int(a < b) if isinstance(a, int) else fn.where(a < b, 1, 0)


TREES = st.recursive(
    st.sampled_from(list(LEAVES)) | st.sampled_from([-3, -1, 1, 2, 3, 6, 12]),
    lambda tree: (
        st.tuples(st.sampled_from([operator.add, operator.add, operator.sub, operator.mul, smaller, step]), tree, tree)
        | st.tuples(st.sampled_from([operator.floordiv, operator.mod]), tree, DIVISORS)
    ),
    max_leaves=10,
)


def worked(tree, leaves, literal):
    if isinstance(tree, tuple):
        return tree[0](*(worked(side, leaves, literal) for side in tree[1:]))
    return leaves[tree] if isinstance(tree, str) else literal(tree)


@settings(max_examples=500, derandomize=True, deadline=None, database=None)
@given(TREES)
def test_simplifying_keeps_every_value_and_bounds_hold(tree):
    e = worked(tree, LEAVES, const)
    for s, t in ((1, 1), (2, 3), (5, 2)):
        for i, j, k in itertools.product({0, s - 1}, range(6), {0, s * t // 2, s * t - 1}):
            values = {"s": s, "t": t, "i": i, "j": j, "k": k}
            expected = worked(tree, values, int)
            assert evaluate(e, {LEAVES[name]: value for name, value in values.items()}) == expected
            assert e.low <= expected <= e.high


def test_a_reshape_and_its_inverse_cancel():
    extents = [S, T + 1, const(12)]
    position = var(3, indices.product(extents))
    assert indices.flatten(indices.unflatten(position, extents), extents) is position
    index = tuple(var(4 + n, extent) for n, extent in enumerate(extents))
    assert indices.unflatten(indices.flatten(index, extents), extents) == index


def test_a_stride_is_found_only_where_the_offset_is_linear():
    assert indices.linear(I * T * 4 + J, I) == (T * 4, J)
    assert indices.linear(J // 2 + J, J) is None
