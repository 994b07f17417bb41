import numpy as np
import pytest

from twinfer.runtime.diff import Noise
from twinfer.runtime.diff.pattern import locate_errors, recover_permutation

RNG = np.random.default_rng(0)
HEADS = RNG.standard_normal((2, 4, 12, 16)).astype(np.float32)
F32, BF16 = Noise(1e-4), Noise(1e-2)


def noisy(values, level):
    return (values + level * RNG.standard_normal(values.shape)).astype(np.float32)


def changed(index, change):
    values = HEADS.copy()
    values[index] = change(values[index])
    return values


@pytest.mark.parametrize(
    ("actual", "words"),
    [
        (changed(np.s_[:, 2], lambda x: x * 1.01), "only head or channel 2 (axis 1), times 1.01"),
        (changed(np.s_[:, :, -1], np.square), "only the last row"),
        (changed(np.s_[1, ..., -3:], lambda x: x + 2), "only slice 1 (axis 0) and the last 3 columns, plus 2"),
        (HEADS * np.float32(0.5), "everywhere, times 0.5"),
        (noisy(HEADS, 1e-3), None),
        (noisy(HEADS, 1.05e-4), None),
    ],
)
def test_where_the_errors_lie(actual, words):
    assert locate_errors(noisy(actual, 1e-6), HEADS, F32) == words


def test_a_place_is_found_under_noise_and_among_integers():
    actual = noisy(changed(np.s_[:, 2], lambda x: x * 1.3), 5e-3)
    assert locate_errors(actual, HEADS, BF16) == "only head or channel 2 (axis 1), times 1.3"
    assert locate_errors(np.array([[1, 2], [3, 9]]), np.array([[1, 2], [3, 4]]), F32) == (
        "only the last row and the last column"
    )


@pytest.mark.parametrize(
    ("actual", "words"),
    [
        (np.roll(HEADS, 1, -1), "rotated by 1 along axis 3"),
        (np.flip(HEADS, 1), "reversed along axis 1"),
        (HEADS.transpose(0, 2, 3, 1).reshape(HEADS.shape), "written with its axes in the order [0, 2, 3, 1]"),
    ],
)
def test_a_reordering_is_recovered_under_noise(actual, words):
    assert recover_permutation(noisy(actual, 3e-3), HEADS, BF16) == words


def test_any_shuffle_of_exact_values_is_recovered():
    assert "changed places" in recover_permutation(HEADS[:, [1, 0, 2, 3]], HEADS, F32)


def test_values_that_merely_sort_alike_are_no_permutation():
    gates = noisy(np.full((64, 512), 0.5), 0.01)
    lone = HEADS.copy()
    lone[0, 0, 0, 0] += 1
    assert recover_permutation(0.5 + (gates - 0.5) / 5, gates, BF16) is None
    assert recover_permutation(noisy(HEADS, 0.05), HEADS, BF16) is None
    assert recover_permutation(noisy(0 * HEADS, 1), HEADS, Noise(0.2)) is None
    assert recover_permutation(lone, HEADS, BF16) is None
