"""A probe of OpenVINO's converter, on a few of each framework's samples."""

import subprocess
import sys

import pytest

from twinfer.runtime.probe import ProbeReport
from twinfer.service.cli import main


def probe(folder, *words):
    with pytest.raises(SystemExit) as ending:
        main(["probe", "OV:CPU", "-o", str(folder), *words])
    assert ending.value.code == 1
    report = ProbeReport.read(folder)
    return report, {case.name: case.outcome for case in report.cases}


def test_pytorch_s_samples_show_a_fault_only_with_tiny_values(tmp_path):
    report, outcomes = probe(tmp_path, "--from", "torch", "--op", "log1p,diagonal,sin", "--type", "f32")
    assert {name: outcome for name, outcome in outcomes.items() if outcome != "pass"} == {
        "diagonal f32": "unsupported",
        "log1p f32 tiny": "wrong",
    }
    assert outcomes["log1p f32"] == outcomes["sin f32 special"] == "pass"
    (group,) = report.groups
    assert (group.fault.ops, group.harm) == (["aten.log1p.default"], "lost precision")


@pytest.mark.sweep
def test_onnx_s_samples_show_faults_whose_reproducers_fail(tmp_path):
    report, outcomes = probe(tmp_path, "--from", "onnx", "--op", "Resize")
    assert outcomes["resize_downsample_sizes_cubic_antialias"] == "wrong"
    assert outcomes["resize_downsample_sizes_cubic"] == "pass"
    for group in report.groups:
        done = subprocess.run([sys.executable, tmp_path / group.fault.reproducer / "repro.py"], capture_output=True)
        assert done.returncode == 1 and b"MISMATCH" in done.stdout
