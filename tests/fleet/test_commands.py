"""The commands, with --ray and without."""

import json
import subprocess
import sys

import pytest
from ray_nodes import RayNode, free_port
from server_process import TWINFER

from twinfer.runtime.errors import ModelError
from twinfer.runtime.fleet.blobs import Blobs, digest_of
from twinfer.runtime.probe import ProbeReport


def twinfer(*arguments):
    return subprocess.run([TWINFER, *map(str, arguments)], capture_output=True, text=True, timeout=300)


def test_a_probe_is_sharded_over_like_devices(cluster, tmp_path):
    chosen = "--op", "Abs,Add", "--type", "f32"
    assert twinfer("probe", "PLANTED", *chosen, "-o", tmp_path / "here").returncode == 0
    done = twinfer("probe", "PLANTED", *chosen, "-o", tmp_path / "there", "--ray", cluster.address)
    assert done.returncode == 1, done.stderr
    here, there, first = (ProbeReport.read(tmp_path / name) for name in ("here", "there", "there/shard0"))
    assert [case.name for case in there.cases] == [case.name for case in here.cases]
    assert [shard["id"] for shard in there.device["shards"]] == ["a/PLANTED", "b/PLANTED"]
    assert len(first.cases) > 0 == len(first.groups)
    (group,) = there.groups
    assert json.loads((tmp_path / "there" / group.fault.reproducer / "repro.json").read_text())["device"] == "PLANTED"


def test_no_survey_outlives_the_connection(cluster, tmp_path):
    """If its reply came as Ray shut down, the command would exit with 1 and print nothing."""
    (python := tmp_path / "python").write_text(
        f'#!/bin/sh\ncase "$*" in *workers.child*) sleep 600;; esac\nexec {sys.executable} "$@"\n'
    )
    python.chmod(0o755)
    with RayNode("slow", cluster.folder, "--join", cluster.address, "--environment", f"stuck={python}"):
        script = f"""
import threading
from twinfer.runtime.fleet.cluster import joined
def is_surveying(): return any("_survey" in thread.name for thread in threading.enumerate())
with joined({cluster.address!r}):
    print(is_surveying())
print(is_surveying())
"""
        assert printed_by(script).split() == ["True", "False"]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["devices", "--ray", "local"], "HOST:PORT"),
        (["devices", "--ray", f"127.0.0.1:{free_port()}"], "no cluster answers"),
        (["node", "--name", "a/b"], "cannot name a node"),
        (["node", "--environment", "old=/no/python"], "not a Python interpreter"),
        (["serve", "--replicas", "2"], "needs --ray"),
    ],
)
def test_a_bad_option_is_refused(arguments, cause):
    done = twinfer(*arguments)
    assert (done.returncode, cause in done.stderr) == (2, True), done.stderr


def printed_by(script):
    return subprocess.check_output([sys.executable, "-P", "-c", script], text=True).strip()


def test_ray_is_not_imported_without_being_asked_for():
    assert printed_by("import sys, twinfer.service.cli, twinfer.service.server; print('ray' in sys.modules)") == "False"


def test_ray_is_silenced_before_it_is_imported():
    script = """
import twinfer.service.fleet.replicas
from ray._common.usage.usage_lib import usage_stats_enabled
from ray._private.ray_constants import ENABLE_RAY_CLUSTER as probes_for_its_address
print(usage_stats_enabled(), probes_for_its_address)
"""
    assert printed_by(script) == "False False"


def test_a_node_keeps_only_whole_files_and_drops_unused_ones_over_its_limit(tmp_path):
    blobs, digests = Blobs(tmp_path / "blobs", kept_bytes=4), []
    for content in (b"one", b"two"):
        (tmp_path / "file").write_bytes(content)
        digests.append(digest_of(tmp_path / "file"))
        blobs.append("short", content[:2])
        with pytest.raises(ModelError, match="changed while it was being sent"):
            blobs.finish("short", digests[-1])
        assert blobs.missing(digests) == {digests[-1]}
        blobs.append("whole", content)
        blobs.finish("whole", digests[-1])
    blobs.trim(in_use=digests[:1])
    assert blobs.missing(digests) == {digests[1]}
