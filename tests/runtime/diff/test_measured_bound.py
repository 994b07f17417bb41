import numpy as np
import pytest
from building import layer, model
from planting import network, stored

import twinfer
from twinfer.runtime.boundary import constant, parameter
from twinfer.runtime.dtypes import DType


def language_head(dtype=DType.f32):
    """Its logits are near -60, and vary by about 1 along a row."""
    rng = np.random.default_rng(0)
    x = parameter("x", dtype, (13, 32))
    logits = layer("MatMul", layer("Tanh", x), constant("w", rng.standard_normal((32, 500)) / 4, dtype))
    return model([x], layer("Add", logits, constant("offset", -60, dtype)))


def compare_with(xml, device, damage):
    """Judge the device against the right outputs, once they have been damaged."""
    right = twinfer.diff(xml, devices="REF")
    expected = {"y0": damage(right.results[0].outputs["y0"].copy())}
    return twinfer.diff(xml, right.inputs, devices=device, expected=expected).results[0].comparisons[0]


def test_garbage_does_not_hide_under_a_rows_offset(tmp_path):
    xml = stored(language_head(), tmp_path).xml
    healthy = compare_with(xml, "REF@bf16", lambda y: y)
    assert (healthy.match, healthy.top1_agreement > 0.9, healthy.kl_divergence < 1e-3) == (True, True, True)
    assert healthy.relative_error == pytest.approx(healthy.healthy_error, rel=0.2)
    noise = np.random.default_rng(1).standard_normal((13, 500))
    garbage = compare_with(xml, "REF@bf16", lambda y: y.mean(-1, keepdims=True) + noise)
    assert (garbage.match, garbage.relative_l2 < 0.05, garbage.cosine > 0.999) == (False, True, True)
    assert (garbage.relative_error > 1, garbage.top1_agreement < 0.2, garbage.kl_divergence > 0.5) == (True,) * 3


def test_a_wrong_offset_and_one_wrong_row_are_still_seen(tmp_path):
    xml = stored(language_head(), tmp_path).xml
    assert compare_with(xml, "REF@f16", lambda y: y + 1).where == "everywhere, plus -1"
    last = np.arange(13)[:, None] == 12
    assert compare_with(xml, "REF@f16", lambda y: np.where(last, y[0], y)).where == "only the last row"


@pytest.mark.parametrize("precision", ["f16", "bf16"])
@pytest.mark.parametrize("shape", [(1, 1), (1, 2), (3, 16), (20, 80)])
def test_a_device_that_rounds_elsewhere_raises_no_alarm(plant, tmp_path, precision, shape):
    xml = stored(network(4, shape), tmp_path).xml
    assert {twinfer.diff(xml, devices=f"PLANTED@{precision}", seed=seed).verdict for seed in range(3)} == {"match"}


def test_two_percent_is_a_fault_at_bf16_where_rounding_does_far_less(plant, tmp_path):
    plant(("tanh0", "scale"))
    (comparison,) = (
        twinfer.diff(stored(network(1, (20, 80)), tmp_path).xml, devices="PLANTED@bf16").results[0].comparisons
    )
    assert (comparison.match, comparison.where, comparison.top1_agreement) == (False, "everywhere, times 1.02", None)


def test_a_model_of_halves_is_measured_too(tmp_path):
    xml = stored(language_head(DType.f16), tmp_path).xml
    assert twinfer.diff(xml, devices="CPU").verdict == "match"
    assert not compare_with(xml, "REF", lambda y: (y + 60) * np.float16(0.7) - 60).match


def test_an_output_that_honest_rounding_ruins_is_a_mismatch(tmp_path):
    x = parameter("x", DType.f32, (8, 64))
    small = layer("Subtract", layer("Add", x, constant("a", 300, DType.f32)), constant("b", 300, DType.f32))
    xml = stored(model([x], small), tmp_path).xml
    report = twinfer.diff(xml, devices="REF@bf16")
    assert (report.verdict, report.results[0].precision) == ("mismatch", "bf16")
    assert "honest rounding alone" in report.warnings[0]
    assert twinfer.diff(xml, devices="REF@f16").verdict == "match"


def test_comparing_nothing_is_no_match(plant, tmp_path):
    xml = stored(network(1), tmp_path).xml
    alone = twinfer.diff(xml, devices="PLANTED", baseline="planted")
    assert (alone.verdict, "nothing was compared" in alone.warnings[0]) == ("error", True)
    with pytest.raises(twinfer.InputError, match="no device"):
        twinfer.diff(xml, devices=[])
    x = parameter("x", DType.f32, (5,))
    found = layer("NonZero", layer("Greater", x, constant("limit", 99, DType.f32)))
    xml = stored(model([x], found), tmp_path, "detector").xml
    assert twinfer.diff(xml, devices="PLANTED").verdict == "error"
    assert twinfer.diff(xml, {"x": [0, 0, 100, 0, 0]}, devices="PLANTED").verdict == "match"


def test_a_baseline_that_is_the_wrong_side_is_named(plant, tmp_path):
    plant(("tanh0", "scale"))
    xml = stored(network(1), tmp_path).xml
    (warning,) = twinfer.diff(xml, devices="REF", baseline="PLANTED").warnings
    assert warning.startswith("the baseline PLANTED is the wrong side")
    assert twinfer.diff(xml, devices="PLANTED", baseline="REF@f16").warnings == ()
