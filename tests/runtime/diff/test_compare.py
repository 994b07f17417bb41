import numpy as np
import pytest

from twinfer.runtime.diff import Element, Noise, Tolerance, compare
from twinfer.runtime.diff.noise import noise_for
from twinfer.runtime.dtypes import DType

F32 = Noise(1e-4)
RNG = np.random.default_rng(0)
BASE = RNG.standard_normal((100, 100)).astype(np.float32)
NOISY = (BASE + 1e-6 * RNG.standard_normal(BASE.shape)).astype(np.float32)


@pytest.mark.parametrize("scale", [1e-20, 1, 1e30])
def test_noise_matches_and_one_wild_value_is_one_mismatch_at_any_scale(scale):
    expected, actual = BASE * np.float32(scale), NOISY * np.float32(scale)
    assert compare("y", actual, expected, F32).match
    actual[3, 4] += 0.005 * scale
    found = compare("y", actual, expected, F32)
    assert (found.mismatched, found.total, found.worst[0].index) == (1, 10_000, (3, 4))


def test_a_small_error_everywhere_is_a_mismatch():
    assert not compare("y", BASE * np.float32(1.0003), BASE, F32).match


def test_a_masks_huge_values_hide_nothing():
    expected = np.where(np.tri(100, dtype=bool), BASE, np.float32(-3e38))
    actual = expected.copy()
    actual[5, 0] += 1
    assert compare("y", actual, expected, F32).mismatched == 1


def test_special_values():
    expected = np.array([np.nan, np.inf, 0.0, np.nan, 1.0, np.inf])
    found = compare("y", np.array([np.nan, np.inf, -0.0, 1.0, np.nan, -np.inf]), expected, F32)
    assert (found.mismatched, found.nan_mismatched, found.max_abs_error) == (3, 2, None)


def test_integers_are_exact_whatever_the_tolerance():
    found = compare("y", np.array([2**64 - 2, 7], np.uint64), np.array([2**64 - 1, 7], np.uint64), Tolerance(1, 9))
    assert (found.mismatched, found.max_abs_error, found.worst) == (1, 1, (Element((0,), 2**64 - 1, 2**64 - 2),))
    assert compare("y", np.array([2**63 - 1]), np.array([-(2**63)]), F32).max_abs_error == 2**64 - 1


@pytest.mark.parametrize("dtype", [DType.f64, DType.f32, DType.f16, DType.bf16, DType.f8e4m3, DType.f4e2m1])
def test_ulps_count_across_zero(dtype):
    smallest = np.array([1], f"u{dtype.numpy.itemsize}").view(dtype.numpy)
    assert compare("y", -smallest, smallest, Tolerance()).max_ulp_error == 2


def test_shape_and_type_disagreements():
    assert compare("y", BASE[:1], BASE[0], F32).disagreement == "shape [1, 100], expected [100]"
    assert not compare("y", np.ones(0, np.int32), np.ones(0, np.int64), F32).match


def test_what_is_left_after_cancellation_is_rounding():
    expected, actual = np.zeros(4, np.float32), np.full(4, 1e-7, np.float32)
    assert compare("y", actual, expected, noise_for(expected, 0, [BASE])).match
    assert not compare("y", actual, expected, noise_for(expected, 0, [BASE * 1e-6])).match


@pytest.mark.parametrize(
    ("actual", "expected"),
    [([True], [False]), ([b"a"], [b"b"]), ([np.inf, 1.5], [1.0, 1.0]), ([1.0], [[1.0]]), ([], [])],
)
def test_a_figure_that_does_not_apply_is_absent(actual, expected):
    sides = (np.array(side, object if b"a" in actual else None) for side in (actual, expected))
    found = compare("y", *sides, F32)
    figures = found.max_abs_error, found.max_rel_error, found.max_ulp_error, found.relative_l2, found.relative_error
    assert figures == (None,) * 5
