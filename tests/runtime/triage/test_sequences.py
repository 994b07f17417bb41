import json
import subprocess

import pytest
from building import layer, model
from planting import network, repro_command
from stateful import ANY, decoder, dense, recurrent

from twinfer.runtime.boundary import constant, parameter
from twinfer.runtime.diff import DiffRequest
from twinfer.runtime.diff.report import PartedVariable
from twinfer.runtime.dtypes import DType
from twinfer.runtime.graph import Node, Value
from twinfer.runtime.ir.reader import read_model
from twinfer.runtime.ops.control.bodies import body_of
from twinfer.runtime.ops.control.conditional import Branch, If
from twinfer.runtime.ops.control.loops import BodyInput, BodyOutput, Loop, Span, TensorIterator
from twinfer.runtime.triage import triage
from twinfer.runtime.triage.flakiness import count_repeats
from twinfer.runtime.workers import DisposableWorkers, LocalTransport


def triaged(graph, bundle=None, device="FICKLE", **request):
    with DisposableWorkers(LocalTransport) as workers:
        return triage(graph, DiffRequest(devices=[device], **request), workers, bundle, depth=True)


def reproduces(folder):
    done = subprocess.run(repro_command(folder), capture_output=True, text=True, timeout=120)
    assert done.stdout.startswith(("MISMATCH: call", "OK")), done.stdout + done.stderr
    return done.returncode == 1


@pytest.mark.parametrize("device", ["FICKLE", "FICKLE@bf16"])
def test_a_fault_at_a_late_step_starts_from_the_captured_state(quirk, tmp_path, device):
    assert triaged(decoder(), device=device).finding == "none"
    quirk("append", longer_than=(1, 24))
    result = triaged(decoder(), tmp_path, device)
    assert (result.layers, result.first_mismatch_step, result.variable) == (["append"], 9, PartedVariable("cache", 9))
    assert (result.faults[0].cause, result.faults[0].needs) == ("values", [])
    assert not read_model(tmp_path / "model.xml").sinks


def test_a_fault_in_carrying_state_replays_the_steps(quirk, tmp_path):
    quirk("read_hidden", from_step=3)
    result = triaged(recurrent(), tmp_path)
    assert sorted(result.layers) == ["cell", "read_hidden", "write_hidden"]
    assert result.faults[0].needs == ["earlier steps"]
    assert len(json.loads((tmp_path / "repro.json").read_text())["tolerances"]) == 4
    assert reproduces(tmp_path)
    quirk()
    assert not reproduces(tmp_path)


@pytest.mark.parametrize("needs_fusion", [False, True])
def test_a_layer_that_only_feeds_a_variable_is_found(quirk, needs_fusion):
    quirk("gate", needs_fusion=needs_fusion)
    result = triaged(recurrent(), steps=3)
    assert (result.layers, result.first_mismatch_step, result.variable) == (["gate"], 1, PartedVariable("delayed", 0))


def test_an_error_at_a_late_step_is_located(quirk):
    quirk("append", longer_than=(1, 20), fails=True)
    result = triaged(decoder())
    assert (result.finding, result.layers) == ("crash", ["append"])


@pytest.mark.parametrize("fails", [False, True])
def test_a_flaky_layer_is_blamed_alone(quirk, tmp_path, fails):
    quirk("tanh2", chance=0.15, fails=fails)
    result = triaged(network(4, (ANY, 16)), tmp_path, repeat=80)
    assert (result.layers, result.faults[0].needs) == (["tanh2"], [])
    assert 0.85**result.flakiness.repeats < 1e-3
    assert json.loads((tmp_path / "repro.json").read_text())["repeats"] == result.flakiness.repeats


def test_flakiness_is_noticed_without_being_asked_for(quirk):
    quirk("tanh2", chance=0.6)
    results = [triaged(network(3)) for _ in range(6)]
    assert {tuple(result.layers) for result in results if result.flakiness} == {("tanh2",)}


def test_rarer_faults_get_more_repeats():
    assert count_repeats(8, 9) < count_repeats(8, 40) < count_repeats(3, 40) < count_repeats(1, 40)


def test_a_sweep_leads_to_the_layer(quirk):
    quirk("tanh1", longer_than=(0, 4))
    result = triaged(network(3, (ANY, 16)), sweep=True)
    assert (result.layers, "x [5, 16]" in result.notes[0]) == (["tanh1"], True)


def cell(x):
    return dense(layer("Tanh", dense(x, "before"), name="inner"), "after")


def branching(x):
    a, b = (parameter(name, DType.f32, (2, 16)) for name in "ab")
    taken, other = Branch(body_of([a], [cell(a)]), (1,), (0,)), Branch(body_of([b], [layer("Abs", b)]), (1,), (0,))
    return Value(Node("choice", If(then_branch=taken, else_branch=other), (constant("yes", True, DType.boolean), x)))


def looping(x, step=cell):
    carried = parameter("carried", DType.f32, (2, 16))
    body = body_of([carried], [step(carried), constant("again", True, DType.boolean)])
    loop = Loop(body=body, inputs=(BodyInput(2, carried=0),), outputs=(BodyOutput(0),), condition=1)
    return Value(Node("loop", loop, (constant("count", 3), constant("begin", True, DType.boolean), x)))


def scanning(x):
    row, span = parameter("row", DType.f32, (1, 16)), Span(axis=0)
    scan = TensorIterator(
        body=body_of([row], [cell(row)]), inputs=(BodyInput(0, span),), outputs=(BodyOutput(0, span),)
    )
    return Value(Node("scan", scan, (x,)))


def around(control):
    x = parameter("x", DType.f32, (2, 16))
    return model([x], dense(control(dense(x, "first")), "last"))


@pytest.mark.parametrize(
    ("control", "inside"),
    [
        (branching, ["choice"]),
        (looping, ["loop"]),
        (scanning, ["scan"]),
        (lambda x: looping(x, branching), ["loop", "choice"]),
    ],
)
def test_a_fault_is_followed_into_a_body(quirk, tmp_path, control, inside):
    quirk("inner")
    (fault,) = triaged(around(control), tmp_path).faults
    assert (fault.layers, fault.inside, fault.reproducer_layers) == (["inner"], inside, 1)


def test_a_loop_whose_body_is_right_is_blamed_as_a_whole(quirk):
    quirk("loop")
    result = triaged(around(looping))
    assert (result.layers, result.faults[0].inside, "as a whole" in result.notes[0]) == (["loop"], [], True)
