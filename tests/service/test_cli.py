import json
from xml.etree import ElementTree

import numpy as np
import pytest
from planting import network, stored
from serving import adder
from stateful import recurrent

from twinfer.runtime.workers import LocalTransport, ServingWorkers, pools
from twinfer.service.cli import main


@pytest.fixture
def twinfer(capsys, monkeypatch, tmp_path):
    """Runs a command, with its devices in this process. Gives the exit status, the output and the complaints."""
    monkeypatch.setattr(pools, "ProcessTransport", lambda grace: LocalTransport())
    monkeypatch.setattr(ServingWorkers.__init__, "__defaults__", (LocalTransport,))
    monkeypatch.chdir(tmp_path)
    stored(adder(), tmp_path, "adder")
    stored(network(2), tmp_path, "net")

    def run(command):
        with pytest.raises(SystemExit) as ending:
            main(command.split())
        return ending.value.code, *capsys.readouterr()

    return run


def test_run_reads_and_writes_numpy_files(twinfer):
    np.save("x.npy", np.array([2**62]))
    np.savez("named.npz", x=np.array([1.0, 2.0]))
    assert str(2**62 + 1) in twinfer("run adder.xml -d ref -i x.npy -o out.npz")[1]
    assert np.load("out.npz")["y0"].tolist() == [2**62 + 1]
    assert json.loads(twinfer("run adder.xml -d ref -i named.npz --json")[1])["outputs"][0]["data"] == [2, 3]


@pytest.mark.parametrize(
    ("command", "words"),
    [
        ("run adder.xml -d tpu", "unknown device"),
        ("run adder.xml -i absent.npy", "cannot read absent.npy"),
        ("run adder.xml -i adder.xml", "not a whole .npy"),
        ("diff adder.xml --shape x=2,2", "rank is 2"),
        ("diff adder.xml --shape x=two", "not a shape"),
        ("diff adder.bin", "XML"),
        ("triage adder.xml -d ref -o .", "already there"),
        ("probe ref --op Nothing", "no op 'Nothing'"),
        ("probe-compare adder.xml adder.xml", "not a probe's report"),
    ],
)
def test_mistakes_exit_2_with_the_cause(twinfer, command, words):
    status, _, complaint = twinfer(command)
    assert (status, words in complaint) == (2, True), complaint


def test_diff_exits_by_its_verdict(twinfer, plant):
    assert twinfer("diff net.xml -d planted --save-inputs in.npz")[0] == 0
    plant(("tanh1", "nan"))
    status, table, _ = twinfer("diff net.xml -d planted -i in.npz")
    assert (status, "1/96" in table, "y0[0, 0] is nan" in table) == (1, True, True)
    plant(("tanh1", "refuse"))
    status, document, _ = twinfer("diff net.xml -d planted,ref --json")
    assert (status, json.loads(document)["results"][0]["status"]) == (3, "unsupported")


def test_triage_never_overwrites_a_reproducer(twinfer, plant):
    plant(("bias1", "zeros"))
    status, text, _ = twinfer("triage net.xml -d planted")
    assert (status, "op: bias1 (Add-1)" in text, "all zeros" in text) == (1, True, True)
    assert json.loads(twinfer("triage net.xml -d planted --json")[1])["bundle"] == "repro-2"


def test_probe_groups_failures_and_compares_reports(twinfer, plant, tmp_path):
    command = "probe planted --op Tanh,Abs --type f32,f16 -o"
    assert twinfer(f"{command} before")[0] == 0
    plant(("Tanh", "zeros"))
    assert twinfer(f"{command} after")[0] == 1
    (group,) = json.loads((tmp_path / "after/report.json").read_text())["groups"]
    assert (tmp_path / "after" / group["fault"]["reproducer"] / "repro.py").exists()
    assert len(ElementTree.parse("after/junit.xml").findall("*/failure")) == len(group["cases"]) > 2
    assert [twinfer(f"probe-compare {pair}")[0] for pair in ("before after", "after before")] == [1, 0]


def test_bench_profiles_kernels_by_layer(twinfer, tmp_path):
    figures = json.loads(twinfer("bench net.xml --seconds 0 --trace trace.json --json")[1])
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert (figures["runs"], len(events)) == (5, len(figures["kernels"]))
    assert {"product0", "tanh1"} <= {name for event in events for name in event["args"]["layers"]}
    assert "p99" in twinfer("bench net.xml --seconds 0 --profile")[1]


def test_options_and_expected_outputs_reach_diff_and_triage(twinfer):
    document = twinfer("diff net.xml -d OV:CPU,REF --option INFERENCE_NUM_THREADS=1 --save-inputs x.npz --json")[1]
    assert [result["options"] for result in json.loads(document)["results"]] == [{"INFERENCE_NUM_THREADS": "1"}, {}]
    assert "none is under test" in twinfer("diff net.xml -d REF --option A=1")[2]
    assert "KEY=VALUE" in twinfer("triage net.xml -d OV:CPU --option A")[2]
    np.save("y.npy", np.ones((6, 16)))
    status, text, _ = twinfer("triage net.xml -d REF -i x.npz -e y.npy")
    assert (status, "both differ from `expected`" in text) == (1, True)


def test_saved_steps_can_be_replayed(twinfer, quirk, tmp_path):
    stored(recurrent(), tmp_path, "cell")
    quirk("gate", from_step=2)
    status, out, _ = twinfer("diff cell.xml -d fickle --steps 5 --save-inputs steps.npz")
    assert (status, "first differ at step 3" in out, "delayed, at step 2" in out) == (1, True, True)
    replayed = json.loads(twinfer("diff cell.xml -d fickle -i steps.npz --json")[1])
    assert (replayed["steps"], replayed["generated"], replayed["results"][0]["first_mismatch_step"]) == (5, {}, 3)
    assert twinfer("diff cell.xml -d fickle -i steps.npz --steps 3")[0] == 0
    assert twinfer("run cell.xml -d ref -i steps.npz")[0] == 0
