"""Folders and config.json as OpenVINO Model Server has them."""

import json

import pytest
from serving import adder, data_of, echo, files_of, infer, local_server, ok, place, refusal, tensor

from twinfer.runtime.dtypes import DType


def configure(models, *entries, **rest):
    text = json.dumps({"model_config_list": [{"config": entry} for entry in entries], **rest})
    (models / "config.json").write_text(text, encoding="utf-8-sig")


def test_a_folder_serves_under_any_file_names_with_its_mapping(models):
    place(adder(), models / "my model/12", stem="Resnet (copy)")
    (models / "my model/12/Resnet (copy).xml").rename(models / "my model/12/NET.XML")
    (models / "my model/12/mapping_config.json").write_text('{"inputs": {"x": "in"}, "outputs": {"y0": "out"}}')
    (models / "my model/notes").mkdir()
    with local_server(models) as client:
        reply = ok(infer(client, "my model", tensor([1], name="in")))
    assert (reply["model_version"], reply["outputs"]) == ("12", [tensor([2], name="out")])


@pytest.mark.parametrize(
    ("options", "declared"),
    [
        ({"shape": "(2,-1,4:8,5)"}, "[2,?,4..8,5]"),
        ({"shape": {"x": "auto"}}, "[?,?,?,?]"),
        ({"batch_size": 8}, "[8,3,1,2]"),
        ({"batch_size": "auto"}, "[?,3,1,2]"),
        ({"batch_size": 8, "shape": "(4,3,1,2)"}, "[4,3,1,2]"),
        ({"layout": "NHWC:NCHW"}, "[1,1,2,3]"),
        ({"layout": "NHWC:NCHW", "shape": "(1,9,9,3)"}, "[1,9,9,3]"),
        ({"layout": "CHWN", "batch_size": "5"}, "[1,3,1,5]"),
    ],
)
def test_options_reshape_the_input(models, options, declared):
    place(adder(shape=(1, 3, 1, 2)), models / "m/1")
    configure(models, {"name": "m", "base_path": "m", **options})
    with local_server(models) as client:
        assert ok(client.get("/v2/models/m"))["inputs"][0]["declared_shape"] == declared


@pytest.mark.parametrize(
    ("layout", "data"),
    [("NHWC:NCHW", [0, 3, 1, 4, 2, 5]), (dict.fromkeys(["x", "y0"], "NHWC:NCHW"), [0, 1, 2, 3, 4, 5])],
)
def test_a_layout_moves_the_data(models, layout, data):
    place(adder(0, (1, 3, 1, 2)), models / "m/1")
    configure(models, {"name": "m", "base_path": str(models / "m"), "layout": layout})
    with local_server(models) as client:
        assert data_of(infer(client, "m", tensor(list(range(6)), shape=[1, 1, 2, 3]))) == data


@pytest.mark.parametrize(
    ("policy", "versions"),
    [
        (None, ["3"]),
        ({"latest": {"num_versions": 2}}, ["2", "3"]),
        ({"specific": {"versions": [1, 2]}}, ["1", "2"]),
        ({"all": {}}, ["1", "2", "3"]),
    ],
)
def test_version_policies(models, policy, versions):
    for number in (1, 2, 3):
        place(adder(number), models / f"m/{number}")
    configure(models, {"name": "m", "base_path": "m", "model_version_policy": policy})
    with local_server(models) as client:
        assert ok(client.get("/v2/models/m"))["versions"] == versions
        assert data_of(infer(client, "m", tensor([0]))) == [int(versions[-1])]
        assert [
            number for number in "123" if client.get(f"/v2/models/m/versions/{number}/ready").is_success
        ] == versions
        status = ok(client.get("/v1/config"))["m"]["model_version_status"]
        assert [entry["version"] for entry in status if entry["state"] == "AVAILABLE"] == versions


def test_target_device_is_the_models_default(models):
    place(adder(0.5, dtype=DType.f32), models / "m/1")
    configure(models, {"name": "m", "base_path": "m", "target_device": "REF@f16"})
    with local_server(models) as client:
        assert ok(infer(client, "m", tensor([1], "FP32")))["parameters"]["device"] == "REF@f16"


def test_what_is_not_honoured_is_named_and_a_bad_entry_spares_the_rest(models, caplog):
    place(adder(), models / "m/1")
    entry = {"name": "m", "base_path": "/mounted/in/a/container/m", "target_device": "NPU", "allow_cache": True}
    configure(
        models, {"name": "bad", "shape": 3}, {"name": "far", "base_path": "s3://b"}, entry, mediapipe_config_list=[]
    )
    with local_server(models) as client:
        assert data_of(infer(client, "m", tensor([0]))) == [1]
        assert len(ok(client.get("/v2/models/m"))["warnings"]) == 2
    for word in ("'allow_cache'", "'NPU'", "'mediapipe_config_list'", "entry 0", "'far'"):
        assert word in caplog.text


def test_a_model_outside_the_store_is_served_but_never_changed(models, tmp_path):
    place(echo(DType.i64), tmp_path / "elsewhere", stem="net")
    models.mkdir()
    configure(models, {"name": "m", "base_path": "../elsewhere/net.xml"})
    with local_server(models) as client:
        assert data_of(infer(client, "m/versions/1", tensor([4]))) == [4]
        assert "config.json" in refusal(client.delete("/v2/models/m"), 409)
        assert "config.json" in refusal(client.post("/v2/models/m/versions", files=files_of(adder())), 409)


def test_edits_take_effect_and_a_broken_file_leaves_the_last_in_force(models):
    place(adder(), models / "m/1")
    with local_server(models) as client:
        configure(models, {"name": "alias", "base_path": "m"})
        assert set(ok(client.post("/v1/config/reload"), 201)) == {"m", "alias"}
        (models / "config.json").write_text('{"model_config_list": [')
        assert set(ok(client.post("/v1/config/reload"), 200)) == {"m", "alias"}
        configure(models)
        assert set(ok(client.post("/v1/config/reload"), 201)) == {"m"}
