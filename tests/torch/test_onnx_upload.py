"""The server converts an uploaded ONNX model, keeps it, and compares with it."""

import base64
import io
import zipfile

import numpy as np
import onnx
import onnx_models
import pytest
from onnx_models import WEIGHTS, parse, point_at, with_external_data
from server_process import until
from serving import local_server, ok

from twinfer.runtime.errors import ModelError
from twinfer.runtime.frameworks.onnx_file import list_external_data, read_onnx


@pytest.fixture
def client(tmp_path):
    with local_server(tmp_path / "models") as client:
        yield client


def upload(client, model, *more):
    return client.post("/v2/models/m/versions", files=[("onnx", ("net.onnx", model.SerializeToString())), *more])


def zipped(members):
    with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
        for name, data in members.items():
            archive.writestr(name, data)
    return content.getvalue()


def assert_multiplies(client):
    x = {"name": "x", "datatype": "FP32", "shape": [4, 4], "data": np.eye(4).ravel().tolist()}
    (y,) = ok(client.post("/v2/models/m/infer", json={"inputs": [x]}))["outputs"]
    assert (y["name"], y["data"]) == ("y", WEIGHTS.ravel().tolist())


def test_the_original_is_kept_and_is_the_baseline_after_a_restart(tmp_path):
    model = with_external_data("Weights.bin")
    with local_server(tmp_path) as client:
        reply = upload(client, model, ("data", ("Weights.bin", WEIGHTS.tobytes())), ("data", ("notes.txt", b"x")))
        assert reply.status_code == 201 and "'notes.txt' is not kept" in reply.json()["warnings"][0]
    stored = {str(file.relative_to(tmp_path / "m/1")) for file in (tmp_path / "m").rglob("*.*")}
    assert stored == {"model.xml", "model.bin", "source/model.onnx", "source/Weights.bin"}
    assert (tmp_path / "m/1/source/model.onnx").read_bytes() == model.SerializeToString()
    with local_server(tmp_path) as client:
        assert ok(client.get("/v2/models/m"))["converted_from"] == "onnx"
        assert_multiplies(client)
        report = ok(client.post("/v2/models/m/diff", json={"devices": ["REF"]}))
        assert (report["verdict"], report["baseline"]) == ("match", "ORT:CPU")
        assert ok(client.post("/v2/models/m/diff", json={"devices": ["REF"], "baseline": "REF"}))["baseline"] == "REF"


def test_a_zip_keeps_external_data_in_its_subfolder(client):
    members = {"export/a.onnx": with_external_data("w/0").SerializeToString(), "export/w/0": WEIGHTS.tobytes()}
    assert client.post("/v2/models/m/versions", files={"zip": zipped(members)}).status_code == 201
    assert_multiplies(client)


def test_tritons_load_takes_onnx(client):
    files = {"model.onnx": with_external_data("w").SerializeToString(), "w": WEIGHTS.tobytes()}
    parameters = {f"file:1/{name}": base64.b64encode(content).decode() for name, content in files.items()}
    ok(client.post("/v2/repository/models/m/load", json={"parameters": parameters}))
    assert_multiplies(client)


def test_a_triage_job_names_the_converter_and_draws_its_layers(client):
    assert upload(client, parse(onnx_models.ANTIALIASED)).status_code == 201
    job = f"/v2/jobs/{client.post('/v2/models/m/triage', json={'devices': ['REF']}).json()['id']}"
    until(lambda: ok(client.get(job))["state"] not in ("queued", "running"))
    result = ok(client.get(job))["result"]
    assert (result["finding"], result["layers"]) == ("conversion", ["shrink"])
    assert {"model.onnx", "repro.py"} < set(
        zipfile.ZipFile(io.BytesIO(client.get(f"{job}/repro.zip").content)).namelist()
    )
    (drawing,) = ok(client.get(f"{job}/graph"))["drawings"]
    assert [box["op"] for box in drawing["boxes"] if box["faulty"]] == ["Interpolate"]


@pytest.mark.parametrize("how, words", [("absolute", "must be a file in"), ("unsent", "not in the upload")])
def test_external_data_is_never_read_from_outside_the_upload(client, tmp_path, how, words):
    (outside := tmp_path / "outside.bin").write_bytes(WEIGHTS.tobytes())
    reply = upload(client, with_external_data(outside if how == "absolute" else "model.bin"))
    assert reply.status_code == 400 and words in reply.json()["error"]
    assert client.get("/v2/models/m").status_code == 404


def test_a_refusal_names_the_operator_and_no_folder_of_the_server(client, tmp_path):
    reply = upload(client, parse(onnx_models.REFUSED))
    assert reply.status_code == 400 and "Det" in reply.json()["error"] and str(tmp_path) not in reply.text


@pytest.mark.parametrize("location", ["../w", "a/../../w", "/w", "..\\w", "C:w", "w\0", "", "."])
def test_a_location_outside_the_folder_is_refused(location):
    with pytest.raises(ModelError, match="must be a file in the model's folder"):
        list_external_data(with_external_data(location))


@pytest.mark.parametrize("place", ["constant", "branch", "function", "sparse", "second key"])
def test_a_location_is_checked_wherever_its_tensor_is(place):
    model, tensor = with_external_data("w"), point_at(onnx.numpy_helper.from_array(WEIGHTS, "c"), "../w")
    constant = onnx.helper.make_node("Constant", [], ["c"], value=tensor)
    if place == "constant":
        model.graph.node.append(constant)
    elif place == "branch":
        branch = onnx.helper.make_graph([], "branch", [], [], [tensor])
        model.graph.node.append(onnx.helper.make_node("If", ["x"], ["z"], then_branch=branch))
    elif place == "function":
        model.functions.add(name="f").node.append(constant)
    elif place == "sparse":
        model.graph.sparse_initializer.add().values.CopyFrom(tensor)
    else:
        model.graph.initializer[0].external_data.add(key="location", value="../w")
    with pytest.raises(ModelError, match=r"'\.\./w'"):
        list_external_data(model)


def test_a_model_that_is_also_a_zip_never_reaches_the_converter(tmp_path):
    model = parse(onnx_models.HEALTHY)
    model.graph.initializer.add(name="unused", raw_data=zipped({"program/archive_format": "pt2"}))
    onnx.save(model, path := tmp_path / "model.onnx")
    with pytest.raises(ModelError, match="is a zip archive"):
        read_onnx(path)
