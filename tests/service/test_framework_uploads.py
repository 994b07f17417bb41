"""What a server says to a framework's files, with no extra installed. tests/torch has the rest."""

import io
import zipfile

import pytest
from serving import adder, files_of, local_server

from twinfer.runtime.frameworks import Framework


def zipped(*names):
    with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
        for name in names:
            archive.writestr(name, "pt2")
    return content.getvalue()


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    with local_server(tmp_path_factory.mktemp("models")) as client:
        yield client


PROGRAM = zipped("program/archive_format", "program/models/model.json")


@pytest.mark.parametrize(
    "part, name, content",
    [
        ("pt2", "a", PROGRAM),
        ("xml", "Program.PT2", PROGRAM),
        ("xml", "model.xml", PROGRAM),
        ("onnx", "model.onnx", PROGRAM),
        ("zip", "model.zip", PROGRAM),
        ("zip", "model.zip", zipped("export/program.pt2")),
    ],
    ids=range(6),
)
def test_a_pt2_is_refused_with_the_reason_under_any_name(client, part, name, content):
    reply = client.post("/v2/models/m/versions", files={part: (name, content)})
    assert reply.status_code == 400 and "can run code" in reply.json()["error"]


def test_onnx_without_the_extra_says_what_to_install(client, monkeypatch):
    monkeypatch.setattr(Framework, "is_installed", False)
    reply = client.post("/v2/models/m/versions", files={"onnx": b"\x08\x09"})
    assert reply.status_code == 400 and "onnx extra" in reply.json()["error"]


@pytest.mark.parametrize("baseline", ["ORT:CPU", "TORCH:CPU"])
def test_a_framework_is_no_baseline_for_an_ir(client, baseline):
    assert client.post("/v2/models/ir/versions", files=files_of(adder())).json()["converted_from"] is None
    for route in ("diff", "triage"):
        reply = client.post(f"/v2/models/ir/{route}", json={"devices": ["REF"], "baseline": baseline})
        assert reply.status_code == 400 and "runs no IR" in reply.json()["error"]
