import numpy as np
import pytest
from building import layer, model
from planting import network

from twinfer.runtime.boundary import constant, parameter
from twinfer.runtime.devices import openvino_device
from twinfer.runtime.devices.base import Outcome
from twinfer.runtime.devices.reference import ReferenceDevice
from twinfer.runtime.diff import DiffRequest
from twinfer.runtime.dtypes import DType
from twinfer.runtime.errors import InputError
from twinfer.runtime.triage import triage
from twinfer.runtime.workers import DisposableWorkers, LocalTransport

X = np.random.default_rng(0).standard_normal((6, 16)).astype(np.float32)


def triaged(graph, device="PLANTED", bundle=None, **request):
    with DisposableWorkers(LocalTransport) as workers:
        return triage(graph, DiffRequest(devices=[device], **request), workers, bundle)


def dense(x, name, gain=1):
    weights = np.random.default_rng(len(name)).standard_normal((64, 64)) * gain / 8
    return layer("MatMul", x, constant(f"{name}.weight", weights, DType.f32), name=name)


def large_angles():
    x = parameter("x", DType.f32, (4, 64))
    angles = dense(layer("Tanh", dense(x, "first"), name="tanh"), "angles", gain=400)
    return model([x], dense(layer("Relu", dense(layer("Sin", angles, name="sin"), "second")), "head"))


@pytest.mark.parametrize("device", ["REF@bf16", "PLANTED@bf16"])
def test_ruin_by_honest_rounding_names_the_layers(plant, device):
    result = triaged(large_angles(), device)
    assert (result.finding, result.computed_in, len(result.faults)) == ("precision", "bf16", 1)
    assert {"angles"} <= set(result.layers) <= {"first", "tanh", "angles"}
    assert result.precision.keep_in_f32 == result.layers
    assert result.precision.mends or device != "REF@bf16"


def test_a_fault_is_found_beneath_ruin(plant):
    plant(("second", "channel"))
    found = [(fault.finding, fault.layers[-1]) for fault in triaged(large_angles(), "PLANTED@bf16").faults]
    assert sorted(found) == [("op", "second"), ("precision", "angles")]


def test_a_fault_is_told_from_noise_at_bf16(plant):
    assert triaged(network(8, (8, 64)), "PLANTED@bf16").finding == "none"
    plant(("product5", "channel"))
    (fault,) = triaged(network(8, (8, 64)), "PLANTED@bf16").faults
    assert (fault.layers, fault.needs, fault.where) == (["product5"], [], "only the last column, times 0")


def test_the_fault_that_does_most_to_the_output_comes_first(plant):
    plant(("hidden", "scale"), ("seen", "scale"))
    x = parameter("x", DType.f32, (6, 16))
    slight = layer("Multiply", layer("Tanh", x, name="hidden"), constant("share", 0.2, DType.f32))
    graph = model([x], layer("Add", slight, layer("Exp", layer("Abs", layer("Sin", x)), name="seen")))
    assert triaged(graph).layers == ["seen", "hidden"]


def test_expected_outputs_can_show_either_side_to_be_the_odd_one(plant):
    graph = network(1)
    (right,) = ReferenceDevice().compile(graph).run([X]).outputs

    def judged(expected):
        result = triaged(graph, inputs=[("x", X)], expected=[("y0", expected)])
        return result.finding, result.outlier, len(result.notes)

    assert judged(right) == ("none", None, 0)
    assert judged(-right) == ("none", "expected", 0)
    plant(("tanh0", "scale"))
    assert judged(right) == ("op", "device", 0)
    assert judged(right * np.float32(1.02)) == ("none", "reference", 0)
    assert judged(-right) == ("op", None, 1)


def test_a_baseline_that_is_the_wrong_side_is_named(plant):
    plant(("tanh0", "scale"))
    result = triaged(network(1), "REF", baseline="PLANTED")
    assert (result.layers, result.outlier, "PLANTED is the wrong side" in result.explanation) == ([], "baseline", True)


def test_the_option_that_mends_a_fault_is_named(monkeypatch, tmp_path):
    """Not every processor quantises dynamically, so here the plugin's results are spoilt while that option is on."""
    run = openvino_device.OpenVinoExecutable.run

    def spoilt(self, *arguments):
        factor = 1 if self._compiled.get_property("DYNAMIC_QUANTIZATION_GROUP_SIZE") == "0" else 2
        return Outcome([y * factor for y in run(self, *arguments).outputs])

    monkeypatch.setattr(openvino_device.OpenVinoExecutable, "run", spoilt)
    assert triaged(network(1), "OV:CPU").workaround is None
    result = triaged(network(1), "OV:CPU", tmp_path, options={"OV:CPU": {"DYNAMIC_QUANTIZATION_GROUP_SIZE": 32}})
    assert result.workaround == {"DYNAMIC_QUANTIZATION_GROUP_SIZE": "0"}
    assert '"DYNAMIC_QUANTIZATION_GROUP_SIZE": "32"' in (tmp_path / "repro.json").read_text()
    assert "right with `DYNAMIC_QUANTIZATION_GROUP_SIZE=0`" in (tmp_path / "report.md").read_text()


def test_a_misspelt_option_is_not_blamed_on_a_layer():
    with pytest.raises(InputError, match="NO_SUCH_OPTION"):
        triaged(network(1), "OV:CPU", options={"OV:CPU": {"NO_SUCH_OPTION": "1"}})


def test_the_precision_that_the_plugin_took_is_reported():
    result = triaged(network(1), "OV:CPU@f16", options={"OV:CPU": {"INFERENCE_PRECISION_HINT": "f32"}})
    assert (result.finding, result.computed_in, "really computed in f32" in result.notes[0]) == ("none", "f32", True)
