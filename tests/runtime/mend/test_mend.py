import json
from dataclasses import replace
from xml.etree import ElementTree

import numpy as np
import pytest
import stock_openvino
from building import layer, model
from planting import network, stored
from stateful import read, with_state

from twinfer.runtime.boundary import constant, parameter
from twinfer.runtime.devices import openvino_device
from twinfer.runtime.devices.reference import ReferenceDevice
from twinfer.runtime.diff import DiffRequest, Tolerance
from twinfer.runtime.dtypes import DType
from twinfer.runtime.errors import InputError
from twinfer.runtime.graph import Extent
from twinfer.runtime.mend import mend
from twinfer.runtime.ops.control.bodies import body_of
from twinfer.runtime.ops.control.conditional import Branch
from twinfer.runtime.workers import DisposableWorkers, LocalTransport, ModelFiles, pools
from twinfer.service.cli import main

X = np.random.default_rng(5).standard_normal((4, 64)).astype(np.float32)


def dense(x, name, gain=1):
    weights = np.random.default_rng(len(name)).standard_normal((64, 64)) * gain / 8
    return layer("MatMul", x, constant(f"{name}.weight", weights, DType.f32), name=name)


def sine_of_large_angles(x):
    angles = dense(layer("Tanh", dense(x, "first"), name="tanh"), "angles", gain=400)
    return dense(layer("Relu", dense(layer("Sin", angles, name="sin"), "second")), "head")


def large_angles(rows=4):
    x = parameter("x", DType.f32, (rows, 64))
    return model([x], sine_of_large_angles(x))


def error_of(actual, graph):
    (right,) = ReferenceDevice().compile(graph).run([X]).outputs
    return np.linalg.norm(actual - right) / np.linalg.norm(right)


@pytest.fixture
def mended(tmp_path):
    def run(source, device="REF@bf16", output="out.xml", budget=900, **request):
        files = source if isinstance(source, ModelFiles) else stored(source, tmp_path)
        with DisposableWorkers(LocalTransport) as workers:
            return mend(files, DiffRequest(devices=[device], **request), workers, tmp_path / output, budget=budget)

    return run


def marked(xml):
    layers = ElementTree.parse(xml).iter("layer")
    return {each.get("name") for each in layers if each.find("rt_info/attribute[@name='precise']") is not None}


def test_the_written_model_is_right_on_other_inputs_and_differs_only_by_its_marks(mended, tmp_path):
    result = mended(large_angles())
    assert (result.outcome, result.keep_in_f32) == ("mended", ["first", "angles"])
    assert result.error_after < 0.05 < 0.2 < result.error_before
    assert marked(tmp_path / "out.xml") == {"first", "angles"}
    written = ReferenceDevice().compile(ModelFiles(tmp_path / "out.xml").read(), "bf16")
    assert error_of(written.run([X]).outputs[0], large_angles()) < 0.05
    text = (tmp_path / "out.xml").read_text()
    assert text.replace('<rt_info><attribute name="precise" version="0" /></rt_info>', "") == (
        (tmp_path / "model.xml").read_text()
    )
    assert sorted(path.name for path in tmp_path.iterdir()) == ["model.bin", "model.xml", "out.bin", "out.xml"]


def test_stock_openvino_honours_the_marks(mended, tmp_path):
    """The batch is dynamic, as OpenVINO fuses small products of fixed shapes into a kernel that ignores the marks."""
    result = mended(large_angles(Extent()), "OV:CPU@bf16", inputs=[("x", X)])
    if result.computed_in != "bf16":
        pytest.skip("OpenVINO does not compute in bf16 on this processor")
    assert (result.outcome, "head" in result.keep_in_f32) == ("mended", False)
    errors = []
    for name in ("model.xml", "out.xml"):
        compiled = stock_openvino.core().compile_model(tmp_path / name, "CPU", {"INFERENCE_PRECISION_HINT": "bf16"})
        errors.append(error_of(compiled(X)[0], large_angles()))
    assert errors[1] < 0.05 < 0.2 < errors[0]


def test_an_overflow_is_mended(mended):
    x = parameter("x", DType.f32, (4, 64))
    result = mended(model([x], dense(dense(dense(x, "first"), "large", 1e5), "small again", 1e-3)), "REF@f16")
    assert (result.outcome, result.error_before, "first" in result.keep_in_f32) == ("mended", np.inf, False)


def test_a_model_that_is_ruined_only_at_later_steps_is_mended(mended):
    x = parameter("x", DType.f32, (4, 64))
    graph = with_state(model([x], sine_of_large_angles(read("last", (4, 64)))), last=x)
    assert mended(graph, steps=1).outcome == "not_needed"
    result = mended(graph, steps=3)
    assert (result.outcome, "angles" in result.keep_in_f32, "head" in result.keep_in_f32) == ("mended", True, False)


def test_layers_inside_a_body_are_marked(mended, tmp_path):
    x, a, b = (parameter(name, DType.f32, (4, 64)) for name in "xab")
    bodies = body_of([a], [sine_of_large_angles(a)]), body_of([b], [layer("Relu", b)])
    then_branch, else_branch = (Branch(body, operands=(1,), results=(0,)) for body in bodies)
    y = layer("If", constant("yes", True, DType.boolean), x, then_branch=then_branch, else_branch=else_branch)
    assert mended(model([x], y)).keep_in_f32 == ["first", "angles"]
    assert marked(tmp_path / "out.xml") == {"first", "angles"}


def test_an_ir_of_version_10_becomes_one_that_can_hold_marks(mended, tmp_path):
    files, xml = stored(large_angles(), tmp_path), tmp_path / "model.xml"
    xml.write_text(xml.read_text().replace('version="11"', 'version="10"'))
    assert mended(files).outcome == "mended"
    assert {node.name for node in ModelFiles(tmp_path / "out.xml").read().nodes if node.precise} == {"first", "angles"}


def test_a_healthy_model_is_copied_unless_a_tolerance_asks_for_more(mended, tmp_path):
    result = mended(network(2, (8, 64)))
    assert (result.outcome, result.keep_in_f32, marked(tmp_path / "out.xml")) == ("not_needed", [], set())
    result = mended(network(2, (8, 64)), tolerance=Tolerance(atol=1e-4))
    assert (result.outcome, result.error_after < 1e-4) == ("mended", True)


@pytest.mark.parametrize("device", ["PLANTED", "PLANTED@bf16"])
def test_a_fault_that_is_not_of_precision_is_said_to_be_so(plant, mended, tmp_path, device):
    plant(("second", "channel"))
    result = mended(large_angles(), device)
    assert (result.outcome, result.output, list(tmp_path.glob("out*"))) == ("not_precision", None, [])


def test_a_device_that_ignores_marks_gets_the_option_that_works(monkeypatch, mended, tmp_path):
    """The plugin here stands for one that rounds whatever the marks and the processor are."""
    compile_model = openvino_device.OpenVinoDevice.compile

    def ignoring(self, graph, precision=None, progress=None):
        if self._options.get("INFERENCE_PRECISION_HINT", precision) != "bf16":
            return compile_model(self, graph, None, progress)
        bare = graph.rewritten(lambda node, inputs: replace(node, inputs=inputs, precise=False).outputs)
        return ReferenceDevice().compile(bare, "bf16")

    monkeypatch.setattr(openvino_device.OpenVinoDevice, "compile", ignoring)
    result = mended(large_angles(), "OV:CPU@bf16")
    assert (result.outcome, result.workaround) == ("marks_ignored", {"INFERENCE_PRECISION_HINT": "f32"})
    assert not list(tmp_path.glob("out*"))


def test_a_device_that_gives_no_result_or_a_spent_budget_is_an_error(plant, mended):
    result = mended(large_angles(), budget=0)
    assert (result.outcome, result.complete, result.output) == ("error", False, None)
    plant(("sin", "refuse"))
    result = mended(large_angles(), "PLANTED@bf16")
    assert (result.outcome, "no kernel" in result.explanation) == ("error", True)


@pytest.mark.parametrize(
    ("output", "words"),
    [
        ("model.xml", "never overwritten"),
        ("link.xml", "never overwritten"),
        ("model.XML", "never overwritten"),
        ("other.xml", "another model's weights"),
        ("out.bin", "must end in .xml"),
        ("missing/out.xml", "no folder"),
    ],
)
def test_no_file_of_the_users_is_lost(mended, tmp_path, output, words):
    files = stored(large_angles(), tmp_path)
    (tmp_path / "link.xml").symlink_to("model.xml")
    (tmp_path / "other.bin").write_text("weights")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    with pytest.raises(InputError, match=words):
        mended(files, output=output)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_the_command_exits_0_only_with_a_written_model(plant, capsys, monkeypatch, tmp_path):
    monkeypatch.setattr(pools, "ProcessTransport", lambda grace: LocalTransport())
    monkeypatch.chdir(tmp_path)
    stored(large_angles(), tmp_path)

    def run(flags):
        with pytest.raises(SystemExit) as ending:
            main(f"mend model.xml -o out.xml {flags}".split())
        return ending.value.code, capsys.readouterr().out

    status, text = run("-d REF@bf16 --json")
    assert (status, json.loads(text)["keep_in_f32"]) == (0, ["first", "angles"])
    plant(("second", "channel"))
    status, text = run("-d PLANTED@bf16")
    assert (status, text.startswith("not_precision"), "Wrote nothing" in text) == (1, True, True)
