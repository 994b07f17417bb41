"""Diff and triage from a framework's model. The faults are real ones of OpenVINO's converter, or planted in ours."""

import dataclasses
import runpy

import numpy as np
import onnx
import onnx_models
import pytest
import torch
from torch.nn import functional

import twinfer
from twinfer.runtime.pytorch import programs

pytestmark = pytest.mark.filterwarnings("ignore")
X = torch.linspace(-2, 3, 12).reshape(3, 4)


def module(function):
    class Program(torch.nn.Module):
        def forward(self, *values):
            return function(*values)

    return Program()


def loses_tiny_values(a):
    return torch.tanh(torch.log1p(a.cos() * 1e-8) * 1e8) + a


@pytest.fixture
def triage(tmp_path):
    def run(model, inputs=None, device="OV:CPU", **settings):
        model = module(model) if callable(model) and not isinstance(model, torch.nn.Module) else model
        return twinfer.triage(model, inputs, device=device, output=tmp_path / "repro", isolate=False, **settings)

    return run


@pytest.fixture
def reproduce(tmp_path, capsys):
    def run(folder="."):
        with pytest.raises(SystemExit) as ending:
            runpy.run_path(tmp_path / "repro" / folder / "repro.py", run_name="__main__")
        return ending.value.code, capsys.readouterr().out

    return run


def test_each_device_gets_the_model_through_its_own_converter():
    report = twinfer.diff(module(loses_tiny_values), (X,), devices=["REF", "OV:CPU"])
    matches = {result.device: [c.match for c in result.comparisons] for result in report.results}
    assert (report.baseline, matches) == ("TORCH:CPU", {"REF": [True], "OV:CPU": [False], "TORCH:CPU": []})
    assert not any("wrong side" in warning for warning in report.warnings)


def test_a_failed_conversion_is_that_device_s_result():
    report = twinfer.diff(module(torch.diagonal), (X,), devices=["OV:CPU", "REF"])
    assert [result.status for result in report.results] == ["unsupported", "ok", "ok"]
    assert report.verdict == "error" and "aten.diagonal" in report.results[0].error


class Total(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(3, 4))

    def forward(self, x):
        return self.total.add_(x) * 1


def test_state_that_the_converter_drops_shows_on_a_second_call(triage):
    result = triage(Total(), (X,))
    assert (result.finding, result.first_mismatch_step) == ("conversion", 1)
    assert triage(Total(), (X,), device="REF").finding == "none"


def test_a_program_s_buffers_carry_on_from_step_to_step():
    report = twinfer.diff(Total(), (X,), devices=["REF"], steps=3)
    assert report.verdict == "match"
    np.testing.assert_allclose(report.results[-1].outputs["output"], 3 * X.numpy(), 1e-6)


def test_a_silent_fault_is_traced_to_its_operator(triage, reproduce, tmp_path):
    result = triage(loses_tiny_values, (X,))
    (fault,) = result.faults
    assert (result.finding, result.layers, fault.ops) == ("conversion", ["log1p"], ["aten.log1p.default"])
    assert fault.cause == "zeros" and __file__ in fault.sources[0] and not fault.cancelled_by
    assert [layer.rpartition("/")[2] for layer in fault.converted_layers] == ["Add", "Log"]
    assert "twinfer" not in (tmp_path / "repro/repro.py").read_text()
    status, said = reproduce()
    assert status == 1 and "MISMATCH: output 0: 12 of 12 wrong" in said


def test_a_tiny_output_is_compared_unless_it_is_only_residue(triage, reproduce):
    assert triage(lambda a: (a @ a.T @ a - a @ (a.T @ a)) / 64, (X,), device="REF").finding == "none"
    assert triage(lambda a: torch.log1p(a * 1e-8), (X,)).layers == ["log1p"]
    assert reproduce()[0] == 1


def test_every_refused_operator_is_named(triage, reproduce):
    result = triage(lambda a: a.sin().diagonal().exp() + a.digamma().sum() + a.diagonal(1), (X,))
    assert sorted(result.layers) == ["diagonal", "diagonal_1", "digamma"]
    assert [(fault.finding, fault.cause) for fault in result.faults] == [("conversion", "unsupported")] * 2
    assert all(reproduce(fault.reproducer)[0] == 1 for fault in result.faults)


def test_two_errors_that_cancel_are_noticed(triage, reproduce):
    image = torch.rand(1, 1, 16, 16, generator=torch.Generator().manual_seed(0))
    result = triage(lambda a: functional.interpolate(a * 2, (5, 5), mode="bicubic", antialias=True), (image,))
    converter, device = result.faults
    assert (result.finding, converter.cancelled_by, device.finding) == ("conversion", "OV:CPU", "op")
    assert result.layers == converter.layers and device.sources == converter.sources
    status, said = reproduce()
    assert status == 1 and "wrong" in said


def test_a_device_s_fault_has_its_source_operator(triage):
    result = triage(lambda a: a.flip(0), (torch.tensor([2**40, 3]),))
    assert result.finding == "op" and result.faults[0].sources[0].startswith("flip (aten.flip.default) at ")


def test_a_fault_is_found_among_writes_in_place(triage):
    assert triage(lambda a: (a.cos().mul_(1e-9).log1p() * 1e9).relu_(), (X,)).layers == ["log1p"]


def test_a_lost_write_to_a_view_names_the_view_and_the_write(triage, tmp_path):
    def program(a):
        b = a.cos()
        b[:, 1:].mul_(3)
        return b.exp()

    assert triage(program, (X,)).finding == "none"
    torch.export.save(torch.export.export(module(program), (X,)), saved := tmp_path / "program.pt2")
    assert triage(saved).layers == ["slice_1", "mul_"]


def test_magnified_rounding_is_not_blamed_on_the_converter(triage):
    values = torch.randn(64, 64, generator=torch.Generator().manual_seed(0))
    assert triage(lambda a: ((a @ a) * 1e6).sin(), (values,), device="REF").finding == "rounding"


def test_a_random_operator_is_not_blamed_on_the_converter(triage):
    result = triage(lambda a: a + torch.rand(3, 4), (X,))
    assert result.finding != "conversion" and "not checked" in result.notes[0]


def test_twinfer_s_own_front_end_is_judged_alike(triage, reproduce, monkeypatch):
    translate = programs.translate_program

    def mistranslate(program):
        for node in program.graph.find_nodes(op="call_function", target=torch.ops.aten.cos.default):
            node.target = torch.ops.aten.sin.default
        return translate(program)

    monkeypatch.setattr(programs, "translate_program", mistranslate)
    result = triage(lambda a: (a * 2).cos() + 1, (X,), device="REF")
    assert result.layers == ["cos"] and result.faults[0].converter.startswith("twinfer")
    assert reproduce()[0] == 1
    monkeypatch.undo()
    assert reproduce()[0] == 0


@pytest.mark.parametrize("text, name", [(onnx_models.ANTIALIASED, "shrink"), (onnx_models.REFUSED, "determinant")])
def test_an_onnx_node_is_named_and_reproduced(triage, reproduce, tmp_path, text, name):
    result = triage(onnx_models.save(tmp_path / "net.ONNX", text), device="REF")
    assert (result.finding, result.layers) == ("conversion", [name])
    assert len(onnx.load(tmp_path / "repro/model.onnx").graph.node) == 1
    assert reproduce()[0] == 1


def test_a_synthetic_reproducer_has_none_of_the_model_s_names_or_values(triage, reproduce, tmp_path):
    x = np.random.default_rng(0).random((1, 1, 16, 16), np.float32)
    triage(onnx_models.save(tmp_path / "net.onnx", onnx_models.ANTIALIASED), {"x": x}, synthetic=True)
    assert not any(b"shrink" in file.read_bytes() for file in (tmp_path / "repro").iterdir())
    assert not np.allclose(np.load(tmp_path / "repro/inputs.npz")["call0_0"], np.cos(x), atol=1e-2)
    assert reproduce()[0] == 1


def test_a_healthy_onnx_model_is_cleared_at_both_stages(triage, tmp_path):
    result = triage(onnx_models.save(tmp_path / "net.onnx", onnx_models.HEALTHY))
    assert result.finding == "none" and "agrees with ONNX Runtime" in result.explanation


def test_another_framework_s_device_is_refused(tmp_path):
    with pytest.raises(twinfer.InputError, match="whose framework is ORT:CPU"):
        twinfer.diff(onnx_models.save(tmp_path / "net.onnx", onnx_models.HEALTHY), baseline="TORCH:CPU")


def test_ports_keep_the_source_s_names_and_order(tmp_path):
    text = "g (float[2] unused, float[2] x) => (float[2] z, float[2] y) { y = Cos(x)  a = Sin(y)  z = Identity(a) }"
    report = twinfer.diff(onnx_models.save(tmp_path / "net.onnx", text), devices=["REF"])
    assert (report.verdict, [*report.inputs], [*report.results[0].outputs]) == ("match", ["unused", "x"], ["z", "y"])


def test_external_data_is_followed_only_where_the_model_s_own_link_leads(tmp_path):
    for folder in ("blobs", "snapshot", "elsewhere"):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "2").write_bytes(onnx_models.WEIGHTS.tobytes())
    onnx.save(onnx_models.with_external_data("w"), tmp_path / "blobs/1", format="protobuf")
    (model := tmp_path / "snapshot/net.onnx").symlink_to("../blobs/1")
    (data := tmp_path / "snapshot/w").symlink_to("../blobs/2")
    (result, _) = twinfer.diff(model, {"x": np.eye(4)}, devices=["REF"]).results
    np.testing.assert_array_equal(result.outputs["y"], onnx_models.WEIGHTS)
    data.unlink()
    data.symlink_to("../elsewhere/2")
    with pytest.raises(twinfer.ModelError, match="link out of the model's folder"):
        twinfer.diff(model, devices=["REF"])


@pytest.mark.parametrize(
    "damage, words",
    [
        (lambda whole: b"", "no graph with outputs"),
        (lambda whole: whole[:-4], "cut short"),
        (lambda whole: b"version https://git-lfs.github.com/spec/v1", "Git LFS pointer"),
        (lambda whole: onnx_models.with_external_data("w").SerializeToString(), "'w', which is not there"),
    ],
)
def test_a_damaged_onnx_file_is_refused_with_the_cause(tmp_path, damage, words):
    (path := tmp_path / "net.onnx").write_bytes(damage(onnx_models.parse(onnx_models.HEALTHY).SerializeToString()))
    with pytest.raises(twinfer.ModelError, match=words):
        twinfer.diff(path)


def test_a_program_loads_without_the_class_that_holds_its_results(tmp_path):
    @dataclasses.dataclass
    class Pair:
        first: torch.Tensor
        second: torch.Tensor

    torch.export.register_dataclass(Pair, serialized_type_name="elsewhere.Pair")
    torch.export.save(torch.export.export(module(lambda a: Pair(a.sin(), a + 1)), (X,)), path := tmp_path / "a.pt2")
    torch.utils._pytree._deregister_pytree_node(Pair)
    report = twinfer.diff(path, devices=["REF", "OV:CPU"])
    assert report.verdict == "match"
    np.testing.assert_array_equal([*report.results[0].outputs.values()][1], X.numpy() + 1)


def test_the_view_that_loses_a_complex_tensor_s_mark_is_named(triage, reproduce):
    def rotary(a, angles):
        pairs, turns = torch.view_as_complex(a.reshape(3, 2, 2)), torch.view_as_complex(angles.cos())
        return torch.view_as_real(pairs * turns.unbind(0)[0])

    assert triage(rotary, (X, X.reshape(3, 2, 2))).layers == ["unbind"]
    assert reproduce()[0] == 1
