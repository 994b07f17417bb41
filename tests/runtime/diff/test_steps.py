import numpy as np
import pytest
from planting import network, stored
from stateful import ANY, decoder, recurrent

import twinfer
from twinfer.runtime.devices import catalog
from twinfer.runtime.diff import DiffRequest, diff
from twinfer.runtime.diff.report import PartedVariable
from twinfer.runtime.diff.roles import pad_mask
from twinfer.runtime.errors import InputError
from twinfer.runtime.workers import DisposableWorkers, LocalTransport

X = np.random.default_rng(0).standard_normal((2, 16)).astype(np.float32)


@pytest.fixture
def diffed(quirk, tmp_path):
    return lambda graph, inputs=None, devices="FICKLE", **request: twinfer.diff(
        stored(graph, tmp_path).xml, inputs, devices=devices, **request
    )


def test_generated_steps_continue_a_language_model(diffed):
    report = diffed(decoder())
    assert (report.verdict, report.warnings, report.results[0].first_mismatch_step) == ("match", (), None)
    assert report.inputs["position_ids"].tolist() == [list(range(16))] * 2
    assert len(report.later_steps) == 15
    for length, step in enumerate(report.later_steps, 17):
        assert (step["input_ids"].shape, step["attention_mask"].tolist()) == ((2, 1), [[1] * length] * 2)
        assert (step["position_ids"].tolist(), step["beam_idx"].tolist()) == ([[length - 1]] * 2, [0, 1])
    assert len({step["input_ids"].tobytes() for step in report.later_steps}) > 10


@pytest.mark.parametrize("device", ["FICKLE", "FICKLE@bf16"])
def test_the_first_step_and_the_variable_are_named(diffed, quirk, device):
    assert diffed(decoder(), devices=device).verdict == "match"
    quirk("append", longer_than=(1, 24))
    result, baseline = diffed(decoder(), devices=device).results
    assert (result.first_mismatch_step, result.step, baseline.step) == (9, 9, 9)
    assert result.variable == PartedVariable("cache", 9)


@pytest.mark.parametrize(
    ("name", "step", "variable"),
    [("gate", 4, PartedVariable("delayed", 3)), ("head", 3, None)],
    ids=["state", "output"],
)
def test_a_variable_may_part_before_the_outputs_or_not_at_all(diffed, quirk, name, step, variable):
    quirk(name, from_step=3)
    result = diffed(recurrent()).results[0]
    assert (result.first_mismatch_step, result.variable) == (step, variable)


@pytest.mark.parametrize("device", ["CPU", "CPU@bf16", "OV:CPU"])
def test_real_devices_carry_state_as_the_reference_does(diffed, device):
    if device.startswith("OV"):
        pytest.importorskip("openvino")
    assert diffed(recurrent(), devices=device).verdict == "match"


def test_a_device_is_asked_for_a_variable_that_is_right_as_an_output(diffed, quirk):
    quirk("gate", from_step=1, needs_fusion=True)
    assert diffed(recurrent(), steps=4).results[0].variable == PartedVariable("delayed", 1)


def test_openvino_tells_what_its_variables_hold():
    pytest.importorskip("openvino")
    executable, state = catalog.find(catalog.DeviceId.parse("OV:CPU")).compile(recurrent()), {}
    executable.run([X], state)
    np.testing.assert_allclose(executable.read_variables(state)["delayed"], 1 / (1 + np.exp(-X)), rtol=1e-5)


def test_one_call_says_that_there_is_state(diffed):
    assert ["has state" in warning for warning in diffed(recurrent(), {"x": X}).warnings] == [True]
    assert not diffed(recurrent(), {"x": X}, steps=2).warnings


def test_listed_steps_are_completed_and_checked(diffed):
    report = diffed(decoder(), steps=[{"input_ids": [[1, 2, 3]]}, {"input_ids": [[4, 5]]}, {}])
    assert [step["position_ids"].tolist() for step in report.later_steps] == [[[3, 4]], [[5]]]
    assert (report.verdict, report.later_steps[1]["attention_mask"].shape) == ("match", (1, 6))
    with pytest.raises(InputError, match="step 1: input 'x' has shape"):
        diffed(recurrent(), steps=[{"x": X}, {"x": X[:1]}])
    with pytest.raises(InputError, match="step 1: layer 'masked'"):
        diffed(decoder(), steps=[{}, {"attention_mask": np.ones((2, 3))}])
    with pytest.raises(InputError, match="0 steps"):
        diffed(recurrent(), steps=[])


def test_expected_outputs_are_of_the_last_step(diffed):
    steps = [{"x": X}, {"x": -X}]
    last, first = (diffed(recurrent(), steps=steps[:count]).results[0].outputs for count in (2, 1))
    assert diffed(recurrent(), steps=steps, expected=last).verdict == "match"
    assert diffed(recurrent(), steps=steps, expected=first).results[0].first_mismatch_step == 1


def test_a_step_can_depend_on_the_outputs_of_the_baseline(quirk, tmp_path):
    chosen = []

    def decode_greedily(done):
        if not done:
            return [("input_ids", np.array([[1, 2, 3]]))]
        chosen.append(done[-1].outputs["y0"][:, -1:].argmax(-1))
        return [("input_ids", chosen[-1])] if len(done) < 5 else None

    quirk("head", factor=-1, from_step=2)
    with DisposableWorkers(LocalTransport) as workers:
        report = diff(stored(decoder(), tmp_path), DiffRequest(devices=["FICKLE"], steps=decode_greedily), workers)
    assert [step["input_ids"].item() for step in report.later_steps] == [token.item() for token in chosen[:4]]
    assert report.results[0].first_mismatch_step == 2


def test_an_error_names_its_step(diffed, quirk):
    quirk("cell", from_step=5, fails=True)
    result = diffed(recurrent()).results[0]
    assert (result.status, result.error) == ("failed", "step 5: the kernel was lost")


def test_repeats_catch_a_flaky_fault(diffed, quirk):
    quirk("tanh1", chance=0.1)
    report = diffed(network(2), repeat=150)
    result = report.results[0]
    assert (report.verdict, result.repeats, result.comparisons[0].match) == ("mismatch", 150, False)
    assert 0 < result.mismatched_repeats < 40
    assert any("flaky" in warning for warning in report.warnings)


def test_a_sweep_reports_the_first_shape_that_fails(diffed, quirk):
    quirk("tanh1", longer_than=(0, 4))
    assert diffed(network(2, (ANY, 16))).verdict == "match"
    report = diffed(network(2, (ANY, 16)), sweep=True)
    assert [tried.shapes["x"][0] for tried in report.swept] == [2, 1, 3, 5]
    assert (report.verdict, report.inputs["x"].shape) == ("mismatch", (5, 16))


def test_a_sweep_pads_masks(diffed, quirk):
    healthy = diffed(decoder(20), sweep=True, steps=2)
    assert (healthy.verdict, {tried.padding for tried in healthy.swept}) == ("match", {None, "left", "right"})
    quirk("masked", needs_zero=True)
    report = diffed(decoder(), sweep=True, steps=3)
    assert (report.verdict, report.inputs["attention_mask"].sum(1).tolist()) == ("mismatch", [7, 4, 1])


def test_padding_leaves_no_causal_row_with_nothing_to_attend_to():
    assert pad_mask(np.ones((3, 5), np.int64), "left").tolist() == [[1, 1, 1, 1, 1], [1, 0, 1, 1, 1], [1, 0, 0, 0, 1]]


def test_a_sweep_of_fixed_shapes_says_so(diffed):
    assert ["no other shape" in warning for warning in diffed(network(1), sweep=True).warnings] == [True]
