import json
from dataclasses import replace

import numpy as np
import pytest
from building import layer, model
from planting import network, stored

import twinfer
from twinfer.runtime.boundary import constant, parameter
from twinfer.runtime.dtypes import DType
from twinfer.service.examples import running_sum


def test_one_devices_crash_hides_no_other_result(plant, tmp_path):
    plant(("tanh0", "crash"))
    report = twinfer.diff(stored(network(1), tmp_path).xml, devices=["planted", "ref"], isolate=True)
    crashed, baseline = report.results
    assert (report.verdict, crashed.device, crashed.status, crashed.signal) == ("error", "planted", "crashed", "SIGFPE")
    assert (baseline.device, baseline.outputs["y0"].shape) == ("ref", (6, 16))


@pytest.mark.parametrize(
    ("damage", "verdict", "status"),
    [("ulp", "match", "ok"), ("nan", "mismatch", "ok"), ("refuse", "error", "unsupported")],
)
def test_verdicts(plant, tmp_path, damage, verdict, status):
    plant(("tanh1", damage))
    summary = twinfer.diff(stored(network(2), tmp_path).xml, devices=["PLANTED"]).summary()
    assert (summary["verdict"], [r["status"] for r in summary["results"]]) == (verdict, [status, "ok"])
    assert json.loads(json.dumps(summary, allow_nan=False))["generated"] == {"x": [6, 16]}


def test_a_callers_tolerance_replaces_the_default(plant, tmp_path):
    plant(("tanh0", "scale"))
    xml = stored(network(1), tmp_path).xml
    assert [twinfer.diff(xml, devices="PLANTED", rtol=r).verdict for r in (None, 0.03, 0.01)] == [
        "mismatch",
        "match",
        "mismatch",
    ]


@pytest.mark.parametrize(("dtype", "device"), [(DType.f32, "CPU"), (DType.f16, "CPU"), (DType.f32, "REF@bf16")])
def test_healthy_devices_match_and_one_changed_element_shows(tmp_path, dtype, device):
    xml = stored(network(2, dtype=dtype), tmp_path).xml
    report = twinfer.diff(xml, devices=[device])
    assert report.verdict == "match"
    expected = report.results[0].outputs["y0"].copy()
    expected[2, 3] += 2
    changed = twinfer.diff(xml, report.inputs, devices=[device], expected={"y0": expected})
    assert (changed.baseline, changed.results[0].comparisons[0].mismatched) == ("expected", 1)


def test_a_baseline_that_proves_little_is_pointed_out(tmp_path):
    x, empty = parameter("x", DType.f32, (2,)), parameter("empty", DType.f32, (0,))
    graph = model([x, empty], layer("Add", x, constant("nan", np.nan, DType.f32)), empty)
    warnings = twinfer.diff(stored(graph, tmp_path).xml, devices=["REF"]).warnings
    assert ["NaN" in warnings[0], "empty" in warnings[1]] == [True, True]


@pytest.mark.parametrize(("damage", "verdict"), [("zeros", "mismatch"), ("scale", "mismatch"), ("ulp", "match")])
def test_an_output_that_is_tiny_by_rights_is_compared(tmp_path, plant, damage, verdict):
    plant(("shrink", damage))
    x = parameter("x", DType.f32, (8,))
    xml = stored(model([x], layer("Multiply", x, constant("tiny", 1e-8, DType.f32), name="shrink")), tmp_path).xml
    assert twinfer.diff(xml, devices=["PLANTED"]).verdict == verdict


@pytest.mark.parametrize("precise", [False, True])
def test_a_match_that_rests_on_a_residue_is_pointed_out(tmp_path, plant, precise):
    def mark(value):
        return replace(value.node, precise=precise).outputs[0]

    plant(("sin", "ulp"))
    x = parameter("x", DType.f32, (64,))
    sin, cos = (mark(layer(name, x, name=name.lower())) for name in ("Sin", "Cos"))
    residue = mark(layer("Subtract", mark(layer("Multiply", mark(layer("Tan", x)), cos)), sin))
    xml = stored(model([x], layer("Abs", layer("Multiply", residue, layer("Tanh", x)))), tmp_path).xml
    report = twinfer.diff(xml, devices=["PLANTED"])
    assert report.verdict == "match" and "count as rounding" in report.warnings[0]
    assert twinfer.diff(xml, devices=["PLANTED"], rtol=1e-3).verdict == "mismatch"


def test_the_library_loads_and_runs(tmp_path):
    summing, state = twinfer.load(stored(running_sum(), tmp_path).xml, "ref"), {}
    assert [summing({"x": [n]}, state)["total"].item() for n in (1, 2, 3)] == [1, 3, 6]
    assert summing({"x": [5]})["total"].tolist() == [5]
    with pytest.raises(twinfer.InputError, match="missing input 'x'"):
        summing({})
