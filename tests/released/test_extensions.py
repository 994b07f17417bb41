"""Plug-ins and ops that were written against an earlier release run unedited."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from planting import network, stored

HERE = Path(__file__).parent
TWINFER = Path(sys.executable).with_name("twinfer")


@pytest.mark.parametrize("plugin", sorted(HERE.glob("plugin-*.zip")), ids=lambda path: path.stem)
def test_a_released_plugin_is_a_device_that_triage_can_judge(plugin, tmp_path):
    stored(network(2), tmp_path)
    (plan := tmp_path / "plan.json").write_text(json.dumps([{"layer": "bias1", "damage": "channel"}]))
    environment = os.environ | {"PYTHONPATH": str(plugin), "TWINFER_PLANTED": str(plan)}
    command = [TWINFER, "triage", "model.xml", "-d", "PLANTED", "--json"]
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.returncode == 1, done.stderr
    result = json.loads(done.stdout)
    assert (result["finding"], result["layers"]) == ("op", ["bias1"])


@pytest.mark.parametrize("script", sorted(HERE.glob("op_*.py")), ids=lambda path: path.stem)
def test_a_released_op_compiles(script):
    assert subprocess.check_output([sys.executable, script], text=True).splitlines() == ["2.5 5.0 0"] * 2
