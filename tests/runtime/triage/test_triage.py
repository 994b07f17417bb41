import subprocess

import numpy as np
import pytest
from building import layer, model
from planting import network, repro_command

from twinfer.runtime.boundary import constant, parameter
from twinfer.runtime.diff import DiffRequest, Tolerance
from twinfer.runtime.dtypes import DType
from twinfer.runtime.graph import Extent
from twinfer.runtime.ir.reader import read_model
from twinfer.runtime.ops.elementwise.unary import Negative
from twinfer.runtime.triage import Control, triage
from twinfer.runtime.triage.trials import TrialRunner
from twinfer.runtime.workers import DisposableWorkers, LocalTransport


def triaged(graph, bundle=None, transport=LocalTransport, device="PLANTED", request=None, **options):
    with DisposableWorkers(transport) as workers:
        return triage(graph, DiffRequest(devices=[device], **request or {}), workers, bundle, **options)


def floats(values):
    return constant(f"c{np.sum(values)}", values, DType.f32)


def test_a_healthy_device_is_not_blamed(plant, tmp_path):
    plant(("Tanh", "ulp"))
    result = triaged(network(), tmp_path / "repro")
    assert (result.finding, result.layers, (tmp_path / "repro").exists()) == ("none", [], False)
    assert triaged(network(), request={"tolerance": Tolerance()}).finding == "rounding"


def test_a_value_that_crosses_a_threshold_is_rounding(plant):
    plant(("sum", "ulp"))
    x = parameter("x", DType.f32, (4,))
    graph = model([x], layer("Ceiling", layer("Add", x, floats(1), name="sum")))
    assert triaged(graph, request={"inputs": [("x", np.arange(4, dtype=np.float32))]}).finding == "rounding"


def test_the_search_is_logarithmic(plant):
    plant(("product50", "scale"))
    result = triaged(network(64))
    assert (result.finding, result.layers) == ("op", ["product50"])
    assert result.trials < 20


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        ("zeros", "zeros"),
        ("channel", "unwritten"),
        ("nan", "nan_made"),
        ("layout", "layout"),
        ("saturate", "saturated"),
        ("unwritten", "varies"),
        ("stale", "stale"),
        ("gain_pair", "shape"),
        ("scale", "values"),
        ("refuse", "unsupported"),
    ],
)
def test_explanations(plant, damage, cause):
    plant(("tanh1", damage))
    (fault,) = triaged(network(3)).faults
    assert (fault.layers, fault.cause) == (["tanh1"], cause)


def test_a_fault_of_every_first_run_is_not_flaky(plant):
    plant(("tanh1", "stale"))
    result = triaged(network(3))
    assert (result.layers, result.flakiness) == (["tanh1"], None)


@pytest.mark.parametrize(("damage", "cause"), [("narrow", "narrowed"), ("f32", "through_f32")])
def test_integer_explanations(plant, damage, cause):
    plant(("sum", damage))
    x = parameter("x", DType.i64, (12,))
    (fault,) = triaged(model([x], layer("Add", x, 3, name="sum"))).faults
    assert (fault.cause, "Reshape" in fault.explanation) == (cause, False)


def test_several_faults_are_all_found(plant):
    plant(("product1", "scale"), ("tanh6", "channel"), ("bias4", "layout", ["product4"]))
    found = sorted((fault.finding, fault.layers) for fault in triaged(network()).faults)
    assert found == [("interaction", ["product4", "bias4"]), ("op", ["product1"]), ("op", ["tanh6"])]


@pytest.mark.parametrize(("many_trials", "count"), [(0, 3), (250, 4)])
def test_a_long_search_stops_after_three_like_faults(plant, monkeypatch, many_trials, count):
    monkeypatch.setattr("twinfer.runtime.triage.locate._MANY_TRIALS", many_trials)
    plant(*((f"bias{n}", "layout", [f"product{n}"]) for n in range(4)))
    result = triaged(network(4))
    assert (len(result.faults), any("still fail" in note for note in result.notes)) == (count, count < 4)


def test_a_fault_that_needs_a_fusion_and_a_dynamic_shape_survives(plant, tmp_path):
    plant(("tanh3", "scale", ["bias3", "product3"], True))
    (fault,) = triaged(network(7, (Extent(), 16)), tmp_path / "repro").faults
    assert (fault.layers, fault.needs) == (["product3", "bias3", "tanh3"], ["dynamic shapes"])


def test_a_fused_pair_is_found_although_its_inner_value_has_another_user(plant):
    plant(("sum", "scale", ["first"]))
    x = parameter("x", DType.f32, (16,))
    first = layer("Abs", x, name="first")
    assert triaged(model([x], layer("Add", first, layer("Tanh", first), name="sum"))).layers == ["first", "sum"]


def test_a_fault_in_preparing_a_weight_is_blamed_on_that_layer(plant):
    plant(("widen", "scale"))
    x = parameter("x", DType.f32, (4,))
    weight = layer("Convert", constant("w", [1, 2, 3, 4], DType.f16), destination_type=DType.f32, name="widen")
    assert triaged(model([x], layer("Tanh", layer("Multiply", x, weight)))).layers == ["widen"]


def quantised():
    rng = np.random.default_rng(0)
    x = y = parameter("x", DType.f32, (32, 16))
    for n in range(4):
        y = layer("FakeQuantize", y, *map(floats, (-4, 4, -4, 4)), levels=256, name=f"quantise{n}")
        y = layer("MatMul", y, floats(rng.standard_normal((16, 16)) / 4), name=f"product{n}")
    return model([x], y)


def test_a_quantised_model_is_judged_segment_by_segment(plant):
    plant(("MatMul", "ulp"))
    assert triaged(quantised()).finding == "none"
    plant(("product1", "scale"))  # well inside the noise that is allowed at the output
    assert triaged(quantised()).layers == ["product1"]


def test_reduced_precision_names_the_first_overflow(plant):
    x = parameter("x", DType.f32, (32,))
    y = layer("Multiply", layer("Tanh", x), floats(1e6), name="up")
    result = triaged(model([x], layer("Divide", y, floats(1e6))), device="PLANTED@f16")
    assert (result.finding, result.faults[0].cause) == ("precision", "overflow")
    assert vars(result.precision) == {"first_overflow": "up", "keep_in_f32": ["up"], "mends": True}


def test_the_reproducer_is_tiny_and_tells_when_the_fault_is_mended(plant, tmp_path):
    plant(("product5", "scale"))
    triaged(network(), folder := tmp_path / "repro")
    graph = read_model(folder / "model.xml")
    assert [node.op.type_name for node in graph.nodes] == ["Parameter", "Constant", "MatMul"]
    assert np.load(folder / "inputs.npz")["call0_0"].tolist() == [[1]]
    assert "MatMul" in (folder / "report.md").read_text()
    faulty = subprocess.run(repro_command(folder), capture_output=True, text=True)
    plant()
    assert (faulty.returncode, faulty.stdout[:8], subprocess.run(repro_command(folder)).returncode) == (
        1,
        "MISMATCH",
        0,
    )


def test_a_fault_in_an_output_that_is_tiny_by_rights_is_found_and_reproduced(plant, tmp_path):
    plant(("shrink", "zeros"))
    x = parameter("x", DType.f32, (8,))
    small = layer("Multiply", layer("Tanh", x), constant("tiny", 1e-8, DType.f32), name="shrink")
    assert triaged(model([x], layer("Abs", small)), folder := tmp_path / "repro").layers == ["shrink"]
    assert subprocess.run(repro_command(folder), capture_output=True).returncode == 1


def test_a_synthetic_reproducer_holds_nothing_of_the_model(plant, tmp_path, monkeypatch):
    monkeypatch.setattr("twinfer.runtime.triage.run.shrink", lambda runner, failure: failure)
    plant(("MatMul", "scale"))
    graph, folder = network(1), tmp_path / "repro"
    assert triaged(graph, folder, synthetic=True).layers == ["product0"]
    everything = b"".join(path.read_bytes() for path in folder.iterdir())
    (weight,) = (node.op.data.tobytes() for node in graph.nodes if node.name == "weight0")
    assert b"MatMul" in everything
    assert not any(secret in everything for secret in (b"product0", b"weight0", weight[:8]))


def test_a_spent_budget_gives_the_best_so_far(plant, tmp_path, monkeypatch):
    plant(("product5", "scale"))
    test = TrialRunner.test

    def running_out(runner, *arguments, **options):
        runner.deadline = 0 if runner.trials >= 4 else runner.deadline
        return test(runner, *arguments, **options)

    monkeypatch.setattr(TrialRunner, "test", running_out)
    result = triaged(network(), tmp_path / "repro")
    assert (result.complete, "product5" in result.layers, len(result.layers)) == (False, True, 6)
    assert (tmp_path / "repro" / "repro.py").exists()


def test_a_hang_is_located(plant):
    plant(("tanh0", "hang"))
    x = parameter("x", DType.f32, (4,))
    graph = model([x], layer("Tanh", layer("Abs", x), name="tanh0"))
    (fault,) = triaged(graph, transport=None, request={"timeout": 3}).faults
    assert (fault.finding, fault.layers) == ("crash", ["tanh0"])


def test_a_bundle_for_our_own_device_holds_its_kernels(tmp_path, monkeypatch):
    monkeypatch.setattr(Negative, "lower", lambda self, k, x: k.elementwise(abs, x))
    x = parameter("x", DType.f32, (9,))
    result = triaged(model([x], layer("Negative", layer("Exp", x), name="minus")), tmp_path, device="CPU")
    assert (result.finding, result.layers) == ("op", ["minus"])
    assert "fabs" in (tmp_path / "kernels/kernel0.ll").read_text()


def test_a_crash_is_located_with_its_signal(plant):
    plant(("tanh0", "crash"))
    stages = []
    x = parameter("x", DType.f32, (4,))
    graph = model([x], layer("Tanh", layer("Abs", x), name="tanh0"))
    (fault,) = triaged(graph, transport=None, control=Control(lambda stage, _: stages.append(stage))).faults
    assert (fault.finding, fault.layers, fault.signal, stages[-1]) == ("crash", ["tanh0"], "SIGFPE", "locating")
