"""What earlier releases offered still exists, and what they stored still opens."""

import io
import json
import shutil
import zipfile
from pathlib import Path

import pytest
from serving import local_server, ok
from surface import surface

from twinfer.runtime.ir.reader import read_model
from twinfer.runtime.probe import ProbeReport

HERE = Path(__file__).parent


def assert_holds(now, then, place):
    """A reply may gain keys, and nothing else."""
    if isinstance(then, dict):
        for key, value in then.items():
            assert_holds(now[key], value, f"{place}.{key}")
    elif isinstance(then, list):
        for n, pair in enumerate(zip(now, then, strict=True)):
            assert_holds(*pair, f"{place}[{n}]")
    else:
        assert now == then, place


def test_no_public_name_is_gone():
    assert set((HERE / "surface.txt").read_text().splitlines()) - surface() == set()


@pytest.mark.parametrize("archive", sorted(HERE.glob("store-*.zip")), ids=lambda path: path.stem)
def test_a_stored_folder_opens_whole(archive, tmp_path):
    shutil.unpack_archive(archive, tmp_path)
    with local_server(tmp_path / "models") as client:
        for method, path, body, answer in json.loads((tmp_path / "answers.json").read_text()):
            assert_holds(ok(client.request(method, path, json=body)), answer, path)
        jobs = {job["kind"]: f"/v2/jobs/{job['id']}" for job in ok(client.get("/v2/jobs"))["jobs"]}
        assert ok(client.get(f"{jobs['triage']}/graph"))["drawings"]
        for kind in ("triage", "probe"):
            zipfile.ZipFile(io.BytesIO(client.get(f"{jobs[kind]}/repro.zip").content)).extractall(tmp_path / kind)
    assert "Tanh" in {node.op.type_name for node in read_model(tmp_path / "triage/model.xml").nodes}
    assert ProbeReport.read(tmp_path / "probe").counts()["wrong"]
