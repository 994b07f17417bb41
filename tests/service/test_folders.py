"""Model folders as people have them: exports, links, mounts, things to skip, and a machine that fails for a while."""

import errno
import json
import os
import pickle
from pathlib import Path

import psutil
import pytest
from serving import adder, data_of, files_of, infer, local_server, ok, place, refusal, tensor, upload

from twinfer.service import examples

EXPORTED = {"architectures": ["Net"], "model_type": "net", "batch_size": 32, "scale": 4, "transformers_version": "5"}


def added(client, name="m"):
    return data_of(infer(client, name, tensor([0])))[0]


def reload(client):
    assert client.post("/v1/config/reload").is_success


def reasons(client):
    return {(e["name"], e["version"]): e["reason"] for e in ok(client.post("/v2/repository/index"))}


def serve_as(models, name, base_path):
    models.mkdir(exist_ok=True)
    entry = {"config": {"name": name, "base_path": str(base_path)}}
    (models / "config.json").write_text(json.dumps({"model_config_list": [entry]}))


def export(folder, amount=1):
    for stem, step in (("openvino_model", amount), ("openvino_tokenizer", 0), ("openvino_detokenizer", 0)):
        place(adder(step), folder, stem)
    (folder / "config.json").write_text(json.dumps(EXPORTED))
    (folder / "training_args.bin").write_bytes(b"?")


@pytest.mark.parametrize(("folder", "name"), [("m/1", "m"), ("m", "m"), ("org/net", "org/net"), ("o/n/3", "o%2Fn")])
def test_an_export_folder_serves_as_it_is(models, folder, name):
    export(models / folder, 5)
    with local_server(models) as client:
        assert added(client, name) == 5
        metadata = ok(client.get(f"/v2/models/{name}"))
        assert added(client, f"{name}/versions/{metadata['version']}") == 5
        assert list(reasons(client).values()) == [""]
    assert [word in str(metadata["warnings"]) for word in ("openvino_tokenizer.xml", "config.json")] == [True, True]


def test_an_export_of_several_models_says_how_to_choose(models):
    for stem in ("openvino_encoder_model", "openvino_decoder_model", "openvino_tokenizer"):
        place(adder(), models / "m", stem)
    with local_server(models) as client:
        assert "base_path" in refusal(client.get("/v2/models/m"), 503)


@pytest.mark.parametrize(
    ("stem", "config", "size"),
    [
        ("model", {"batch_size": 4, "model_type": "mine", "a": 1, "b": 2}, 4),
        ("model", EXPORTED, -1),
        ("net", {"batch_size": 4, "comment": "mine"}, 4),
        ("net", {"batch_size": 4, "epochs": 3, "learning_rate": 0.1}, -1),
    ],
)
def test_a_versions_config_holds_options_unless_an_exporter_wrote_it(models, stem, config, size):
    place(adder(), models / "m/1", stem)
    (models / "m/1/config.json").write_text(json.dumps(config))
    with local_server(models) as client:
        assert ok(client.get("/v2/models/m"))["inputs"][0]["shape"] == [size]


def test_an_upload_never_hides_what_a_folder_serves(models):
    export(models / "m")
    export(models / "org/net")
    with local_server(models) as client:
        for name, cause in (("m", "no version folders"), ("org", "'org/net'")):
            assert cause in refusal(client.post(f"/v2/models/{name}/versions", files=files_of(adder())), 409)
        assert "on disk" in refusal(client.delete("/v2/models/org/net"), 409)
        refusal(client.delete("/v2/models/org"), 404)
        ok(client.post("/v2/repository/models/org%2Fnet/unload"))
        ok(client.post("/v2/repository/models/org/net/load"))
        assert [added(client), added(client, "org/net")] == [1, 1]


@pytest.mark.parametrize("name", ["o/..", "o/../../outside", "../outside", "o/.hidden"])
def test_a_name_with_slashes_stays_inside_the_store(models, name):
    for folder in ("outside", "models/o/.hidden"):
        place(adder(), models.parent / folder)
    with local_server(models) as client:
        refusal(client.get("/v2/models/" + name.replace("/", "%2F")), 404)


@pytest.mark.parametrize("base_path", ["", "snapshots/0a1b", "snapshots/0a1b/openvino_model.xml"])
def test_a_hugging_face_cache_serves_through_its_links(models, tmp_path, base_path):
    export(blobs := tmp_path / "hub/blobs", 7)
    (snapshot := tmp_path / "hub/snapshots/0a1b").mkdir(parents=True)
    for number, file in enumerate(sorted(blobs.iterdir())):
        (snapshot / file.name).symlink_to(f"../../blobs/{file.rename(blobs / f'f{number}').name}")
    (tmp_path / "hub/refs").mkdir()
    (tmp_path / "hub/refs/main").write_text("0a1b")
    serve_as(models, "org/net", tmp_path / "hub" / base_path)
    with local_server(models) as client:
        assert added(client, "org%2Fnet") == 7


@pytest.mark.parametrize(
    ("link", "target", "base_path"),
    [
        ("models", "", None),
        ("models/m", "m", None),
        ("models/m/1", "m/1", None),
        ("current", "m", "current"),
        ("current", "m/1", "current/model.xml"),
        ("current.xml", "m/1/model.xml", "current.xml"),
    ],
)
def test_a_link_that_is_switched_is_followed(models, tmp_path, link, target, base_path):
    def switch(release):
        place(adder(release), tmp_path / f"release{release}/m/1")
        (tmp_path / link).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "next").symlink_to(tmp_path / f"release{release}" / target)
        (tmp_path / "next").rename(tmp_path / link)

    switch(1)
    if base_path:
        serve_as(models, "m", tmp_path / base_path)
    with local_server(models) as client:
        assert added(client) == 1
        switch(2)
        reload(client)
        assert added(client) == 2


def test_a_model_whose_folder_is_a_mount_takes_uploads_and_deletes(models, monkeypatch):
    def rename(source, target, real=os.rename):
        if Path(source) == mount:
            raise OSError(errno.EBUSY, "Device or resource busy")
        if (mount in Path(source).parents) != (mount in Path(target).parents):
            raise OSError(errno.EXDEV, "Invalid cross-device link")
        real(source, target)

    place(adder(1), (mount := models / "m") / "1")
    monkeypatch.setattr(os, "rename", rename)
    with local_server(models) as client:
        assert upload(client, "m", adder(2))["versions"] == ["1", "2"]
        assert added(client) == 2
        ok(client.delete("/v2/models/m"))
        refusal(client.get("/v2/models/m"), 404)
    assert not any(path.is_file() for path in models.rglob("*"))


def test_whatever_is_skipped_is_named_with_the_reason(models, caplog):
    for folder in ("zero/0", "m/1", "m/v2", "m/03", "stats/1", "", os.fsdecode(b"caf\xe9/1")):
        place(adder(), models / folder)
    for file in ("README.md", "m/README.md", "m/config.pbtxt", "net.onnx"):
        (models / file).write_text("")
    (models / "gone").symlink_to("nowhere")
    serve_as(models, "lost", "/no/such/folder")
    wanted = {
        ("m", "1"): "",
        ("m", "03"): "no leading zero",
        ("m", "v2"): "named by a number",
        ("m", "config.pbtxt"): "not read",
        ("zero", ""): "no version",
        ("zero", "0"): "from 1",
        ("stats", ""): "cannot name a model",
        ("caf\\udce9", ""): "cannot name a model",
        ("model.xml", ""): "version folder",
        ("net.onnx", ""): "OpenVINO IR",
        ("gone", ""): "link to nothing",
        ("lost", ""): "'base_path'",
    }
    with local_server(models) as client:
        reload(client)
        given = reasons(client)
        assert "no version" in refusal(client.get("/v2/models/zero"), 404)
    assert given.keys() == wanted.keys()
    assert [key for key, words in wanted.items() if words not in given[key]] == []
    assert caplog.text.count("'zero/0'") == 1


def step(client, value, **parameters):
    return data_of(infer(client, "m", tensor([value]), sequence_id=1, **parameters))[0]


def test_a_readme_is_not_a_new_version(models):
    place(examples.running_sum(), models / "m/1")
    with local_server(models) as client:
        step(client, 5, sequence_start=True)
        for file in ("README.md", "model.xml.bak"):
            (models / "m/1" / file).write_text("notes")
        ok(client.post("/v1/config/reload"), 200)
        assert step(client, 1) == 6


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "cp1252"])
def test_labels_are_utf_8_or_a_message_says_so(client, models, encoding):
    labels = "cat\fnap \r\ncafé\r\n\r\n".encode(encoding)
    place(adder(0), models / "m/1")
    (models / "m/1/labels.txt").write_bytes(labels)
    best = data_of(infer(client, "m", tensor([2, 1]), outputs=[{"name": "y0", "parameters": {"classification": 2}}]))
    uploaded = client.post("/v2/models/other/versions", files=files_of(adder()) | {"labels": labels})
    if encoding.startswith("utf-8"):
        assert (best, ok(uploaded, 201)["warnings"]) == (["2:0:cat\fnap", "1:1:café"], [])
    else:
        assert best == ["2:0", "1:1"]
        assert "not UTF-8" in ok(client.get("/v2/models/m"))["warnings"][0]
        assert "not UTF-8" in refusal(uploaded)


def break_calls(monkeypatch, owner, function, folder, number):
    """Make a function fail for every path under a folder."""
    real = getattr(owner, function)

    def failing(path, *arguments, **options):
        if isinstance(path, Path) and path.is_relative_to(folder):
            raise OSError(number, os.strerror(number))
        return real(path, *arguments, **options)

    monkeypatch.setattr(owner, function, failing)


@pytest.mark.parametrize("number", [errno.EMFILE, errno.EACCES, errno.EIO])
@pytest.mark.parametrize(
    ("owner", "function", "under"),
    [(os, "listdir", ""), (os, "listdir", "m"), (os, "listdir", "m/2"), (os, "stat", "m/2"), (Path, "open", "")],
)
def test_a_passing_fault_of_the_machine_changes_nothing(models, owner, function, under, number):
    for folder in ("m/1", "m/2", "withdrawn/1"):
        place(examples.running_sum(), models / folder)
    with local_server(models) as client:
        step(client, 5, sequence_start=True)
        ok(client.post("/v2/repository/models/withdrawn/unload"))
        with pytest.MonkeyPatch.context() as patch:
            break_calls(patch, owner, function, models / under, number)
            client.post("/v1/config/reload")
            assert client.get("/v2/models/m/versions/1").status_code == (200 if under == "m/2" else 503)
            assert client.get("/v2/models/withdrawn").status_code in (404, 503)
            assert step(client, 1) == 6
        reload(client)
        assert step(client, 1) == 7
        ok(client.get("/v2/models/m/versions/1"))
        assert "unloaded" in refusal(client.get("/v2/models/withdrawn"), 404)


def test_a_version_that_could_not_be_opened_is_tried_again(models):
    place(adder(1), models / "m/1")
    with local_server(models) as client:
        place(adder(2), models / "m/2")
        with pytest.MonkeyPatch.context() as patch:
            break_calls(patch, Path, "open", models / "m/2", errno.EACCES)
            reload(client)
            assert (added(client), "Permission denied" in reasons(client)["m", "2"]) == (1, True)
        reload(client)
        assert added(client) == 2


def test_loaded_versions_hold_no_descriptors(client, models):
    for amount in range(3):
        upload(client, "m", adder(amount))
        assert added(client) == amount
    assert [file.path for file in psutil.Process().open_files() if file.path.startswith(str(models))] == []


def test_what_crosses_to_a_worker_holds_nothing_of_the_service(client):
    upload(client, "m", adder(), batch_size=2)
    assert b"twinfer.service" not in pickle.dumps(client.core.repository.entries["m"].current.source)
