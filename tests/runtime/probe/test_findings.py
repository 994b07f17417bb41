import re

import numpy as np
import pytest
from building import layer, model

from twinfer.runtime.boundary import constant, parameter
from twinfer.runtime.choices import When, list_choices
from twinfer.runtime.dtypes import DType
from twinfer.runtime.ir.reader import read_model
from twinfer.runtime.ops.registry import definitions
from twinfer.runtime.ops.samples import variants
from twinfer.runtime.probe import ProbeReport, Selection, probe
from twinfer.runtime.probe.cases import cases
from twinfer.runtime.probe.domain import find_violation
from twinfer.runtime.probe.report import CaseResult
from twinfer.runtime.triage.case import ReferenceCase
from twinfer.runtime.triage.choices import find_choices, quote_choices
from twinfer.runtime.triage.operands import list_layer_values
from twinfer.runtime.triage.trials import TrialRunner
from twinfer.runtime.workers import DisposableWorkers, LocalTransport


@pytest.fixture
def run(plant, tmp_path, monkeypatch):
    """Probes PLANTED, where each op that is named has its outputs changed by a function of the planted step."""
    import twinfer_planted

    def run(types, **damages):
        for op, damage in damages.items():
            monkeypatch.setitem(twinfer_planted.DAMAGES, op, damage)
        plant(*((op, op) for op in damages))
        with DisposableWorkers(LocalTransport) as workers:
            return probe("PLANTED", Selection(list(damages), types, 0), workers, tmp_path, budget=600, timeout=600)

    return run


def case_of(op, *arrays, **attributes):
    inputs = [parameter(f"x{n}", DType.of(array), array.shape) for n, array in enumerate(arrays)]
    axis = [constant("axis", 0)] if op in ("Gather", "ReduceMax") else []
    return ReferenceCase.of(model(inputs, layer(op, *inputs, *axis, **attributes)), arrays)


def i32(*values):
    return np.array(values, np.int32)


def f32(*values):
    return np.array(values, np.float32)


def scramble(y):
    """Changes values with no pattern that triage knows."""
    return np.where(y > 0, -0.3, 0.7) + y.astype(np.float64) / 3


def fail(step):
    raise RuntimeError("an index is too large")


@pytest.mark.parametrize(
    ("case", "reason"),
    [
        (case_of("Divide", i32(4, 5), i32(2, 0)), "divides by zero"),
        (case_of("Mod", i32(-(2**31)), i32(-1)), "least integer"),
        (case_of("Sqrt", i32(4, -4)), "function's domain"),
        (case_of("Acos", f32(0.5, 2)), "function's domain"),
        (case_of("Exp", i32(1, 80)), "does not fit"),
        (case_of("Convert", f32(1, 3e10), destination_type=DType.i32), "does not fit"),
        (case_of("BitwiseLeftShift", i32(1, 1), i32(3, 32)), "shift count"),
        (case_of("GatherElements", f32(1, 2), i32(0, 2), axis=0), "out of range"),
    ],
)
def test_an_input_outside_the_domain_is_found_and_can_be_repaired(case, reason):
    violation = find_violation(case)
    assert reason in violation.reason
    assert find_violation(violation.repair()) is None


@pytest.mark.parametrize(
    ("case", "quoted"),
    [
        (case_of("Add", i32(1), i32(2)), []),
        (case_of("Add", i32(2**31 - 1), i32(2)), ["Integers wrap."]),
        (case_of("Maximum", f32(1), f32(2)), []),
        (case_of("Maximum", f32(np.nan), f32(2)), ["NaN on either side gives NaN."]),
        (case_of("Gather", f32(1, 2), i32(1)), []),
        (case_of("ReduceMax", f32(np.nan, 2)), ["NaN wins."]),
        (case_of("Convert", f32(1.5), destination_type=DType.f16), ["Floats round to nearest, ties to even."]),
        (case_of("BitwiseLeftShift", i32(-3), i32(1)), []),
        (case_of("BitwiseRightShift", i32(-3), i32(1)), ["It keeps the sign."]),
        (case_of("Divide", i32(3), i32(0)), ["An integer divided by zero gives 0, with a remainder of 0."]),
    ],
)
def test_only_the_choice_that_a_case_meets_is_quoted(case, quoted):
    assert [choice.partition(": ")[2] for choice in quote_choices(list_layer_values(case))] == quoted


def test_false_alarms_are_kept_apart(run):
    report = run(
        ["i32", "f32"],
        Divide=lambda s: np.where(s.operands[1] == 0, 77, s.y) if s.y.dtype == np.int32 and s.y.ndim < 3 else s.y,
        GatherElements=lambda s: fail(s) if (s.operands[1] >= max(s.operands[0].shape, default=1)).any() else s.y,
        Multinomial=lambda s: s.y[:, ::-1],
    )
    assert (report.groups, report.verdict) == ([], "match")
    reasons = {case.op: case.reason for case in report.cases if case.outcome == "undefined"}
    assert reasons.keys() == {"Divide", "GatherElements", "Multinomial"}
    assert reasons["GatherElements"] == "an index is out of range"


def test_a_sample_may_say_itself_that_it_is_undefined():
    assert {case.undefined for case in cases(Selection(["Inverse"], ["f32"], 0))} == {"", "two have no inverse"}


def test_a_random_op_must_still_keep_to_its_range(run):
    assert run(["f32"], Multinomial=lambda s: s.y + 1000).verdict == "mismatch"


def test_a_fault_beside_undefined_elements_is_filed_from_inside_the_domain(run, tmp_path):
    report = run(["i32"], Divide=lambda s: s.y + 5)
    assert report.groups
    assert not any(case.outcome == "undefined" for case in report.cases)
    for group in report.groups:
        assert (group.certainty, group.fault.caveat) == ("certain", None)
        graph = read_model(tmp_path / group.fault.reproducer / "model.xml")
        inputs = np.load(tmp_path / group.fault.reproducer / "inputs.npz")
        assert find_violation(ReferenceCase.of(graph, [inputs[f"call0_{n}"] for n in range(len(graph.inputs))])) is None


def test_faults_without_a_pattern_each_have_their_own_reproducer(run, tmp_path):
    def damage(step):
        is_struck = DType.of(step.y) is not DType.f32 or step.y.ndim == 3
        return scramble(step.y) if is_struck else step.y

    report = run(["f32", "f16"], Gather=damage)
    types = {case.name: case.type for case in report.cases}
    patternless = [group for group in report.groups if group.fault.cause == "values"]
    assert {group.type for group in patternless} == {"f32", "f16"}
    for group in patternless:
        assert {types[name] for name in group.cases} == {group.type}
        assert read_model(tmp_path / group.fault.reproducer / "model.xml").outputs[0].value.dtype.name == group.type
        if group.type == "f32":
            assert len({re.search(r"sample\d+", name)[0] for name in group.cases}) == 1
    assert len({group.fault.reproducer for group in report.groups}) == len(report.groups)


def test_findings_are_ranked_and_show_the_elements_that_differ(run, tmp_path):
    report = run(
        ["f32"], Relu=lambda s: np.nan_to_num(s.y, posinf=np.inf), Abs=lambda s: -s.y, Cos=lambda s: s.y * 1.002
    )
    best = {}
    for group in report.groups:
        best.setdefault(group.fault.ops[0], group)
    assert [(op, group.certainty, group.harm) for op, group in best.items()] == [
        ("Abs-1", "certain", "wrong values"),
        ("Cos-1", "certain", "lost precision"),
        ("Relu-1", "likely", "special values"),
    ]
    text = (tmp_path / best["Relu-1"].fault.reproducer / "report.md").read_text()
    assert re.search(r"index +operand 0 +expected +actual\n\[\d+\] +nan +nan +0.0", text)
    assert "Relu: NaN stays NaN." in text
    assert "choices" not in best["Abs-1"].fault.basis


def test_a_wrong_case_has_its_finding_even_if_the_budget_ends_on_it(run, monkeypatch, tmp_path):
    test = TrialRunner.test

    def test_then_run_out(runner, *arguments):
        if failure := test(runner, *arguments):
            runner.deadline = 0
        return failure

    monkeypatch.setattr(TrialRunner, "test", test_then_run_out)
    report = run(["f32"], Tanh=lambda s: scramble(s.y))
    (group,) = report.groups
    assert (report.complete, report.verdict, ProbeReport.read(tmp_path).verdict) == (False, "mismatch", "mismatch")
    assert (tmp_path / group.fault.reproducer / "repro.py").exists()


def test_an_older_report_with_a_wrong_case_and_no_group_is_a_mismatch():
    results = [CaseResult("a", "Abs", "f32", "pass"), CaseResult("b", "Abs", "f32", "wrong")]
    assert ProbeReport({}, results).verdict == "mismatch"


def test_every_op_s_first_sample_can_be_checked_and_its_choices_chosen():
    for definition in definitions():
        for variant in variants(definition)[:1]:
            case = ReferenceCase.of(*variant.case())
            find_violation(case)
            always = {choice for choice in list_choices(definition.choices) if choice.when is When.ALWAYS}
            assert all(always <= set(find_choices(layer)) for layer in list_layer_values(case)[-1:])
