"""Folders and config.json as OpenVINO Model Server has them."""

import json

import pytest
from serving import adder, data_of, echo, files_of, infer, local_server, ok, place, refusal, tensor, upload

from twinfer.runtime.dtypes import DType
from twinfer.service.models.options import Options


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


@pytest.mark.parametrize("mean", ["[10, 20, 30]", "(10,20,30)", [10, 20, 30]])
def test_preprocessing_options_reach_the_numbers(models, mean):
    place(adder(0, (1, 3, 1, 1), DType.f32), models / "m/1")
    options = {"layout": "NHWC:NCHW", "color_format": "BGR:RGB", "precision": "uint8:fp32", "scale": "2"}
    configure(models, {"name": "m", "mean": mean, **options})
    with local_server(models) as client:
        assert data_of(infer(client, "m", tensor([130, 60, 12], "UINT8", [1, 1, 1, 3]))) == [1, 20, 50]
        assert ok(client.get("/v2/models/m"))["warnings"] == []


@pytest.mark.parametrize(
    ("options", "device"),
    [
        ({"plugin_config": {"INFERENCE_PRECISION_HINT": "bf16"}}, "REF@bf16"),
        ({"plugin_config": '{"ENFORCE_BF16": "YES"}'}, "REF@bf16"),
        ({"plugin_config": {"INFERENCE_PRECISION_HINT": "FP32"}, "target_device": "REF@f16"}, "REF"),
        ({"plugin_config": {"DYNAMIC_QUANTIZATION_GROUP_SIZE": 0, "CACHE_DIR": "/cache"}}, "REF"),
    ],
)
def test_a_precision_hint_is_honoured(client, options, device):
    upload(client, "m", adder(0.5, dtype=DType.f32), **options)
    assert ok(infer(client, "m", tensor([1], "FP32")))["parameters"]["device"] == device


def test_options_for_speed_are_read_and_a_bad_one_is_only_a_warning():
    hints = {"CPU_THROUGHPUT_STREAMS": "CPU_THROUGHPUT_AUTO", "PERFORMANCE_HINT": "throughput"}
    good = Options.validate_new({"nireq": 4, "plugin_config": hints}, "it")
    assert (good.nireq, good.plugin_config.num_streams, good.plugin_config.performance_hint) == (
        4,
        "AUTO",
        "THROUGHPUT",
    )
    assert Options.validate_new({"plugin_config": {"NUM_STREAMS": "2"}}, "it").plugin_config.num_streams == 2
    bad = Options.validate_new({"nireq": -1, "plugin_config": {"NUM_STREAMS": "many"}}, "it")
    assert (bad.nireq, bad.plugin_config.num_streams) == (0, None)
    assert bad.warnings() == [
        f"option {key!r} is not honoured" for key in ("nireq=-1", "plugin_config.NUM_STREAMS=many")
    ]


PINNED = {"name": "m", "model_version_policy": {"specific": {"versions": [1]}}}


def listing(entry):
    return json.dumps({"model_config_list": [entry]})


def pinned_with(**options):
    return listing({"config": PINNED | options})


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (pinned_with(shape=[1]), "shape"),
        (pinned_with(mean="1,two"), "mean"),
        (pinned_with(shape="(1,x)"), "option 'shape'"),
        (pinned_with(layout="NHWC-NCHW"), "option 'layout'"),
        (pinned_with().removesuffix("}]}") + ', "config": {"name": "other"}}]}', "'config' twice"),
        (pinned_with(scale=0), "cannot be 0"),
        (pinned_with(meen=3), "'mean'"),
        (pinned_with(low_latency_transformation=True), "low_latency_transformation"),
        (pinned_with(plugin_config={"KV_CACHE_PRECISION": "u8"}), "KV_CACHE_PRECISION"),
        (pinned_with(plugin_config={"INFERENCE_PRECISION_HINT": "i8"}), "INFERENCE_PRECISION_HINT"),
        (pinned_with(plugin_config={"DEVICE_PROPERTIES": {"CPU": {"ENFORCE_BF16": "YES"}}}), "DEVICE_PROPERTIES"),
        (pinned_with(base_path="gs://bucket/m"), "not a local path"),
        (pinned_with().replace("model_version_policy", "model_version_polcy"), "'model_version_policy'"),
        (pinned_with().replace("specific", "specfic"), "'specfic'"),
        (pinned_with(base_path="m").replace('"name"', '"nmae"'), "needs a 'name'"),
        (pinned_with().replace('"name"', '"nmae"'), "needs a 'name'"),
        (pinned_with().replace("model_config_list", "models"), "'model_config_list'"),
        (pinned_with().replace("}]", "},]"), "not valid JSON"),
        (pinned_with()[:9], "not valid JSON"),
        (listing(PINNED), "must have the form"),
        (listing({**PINNED, "config": {"name": "m"}}), "not inside it"),
    ],
    ids=lambda value: "" if value.startswith("{") else value,
)
def test_a_mistake_keeps_the_last_good_entry_or_holds_the_model_back(models, text, cause):
    for number in (1, 2):
        place(adder(number), models / f"m/{number}")

    def reload_with(text):
        (models / "config.json").write_text(text)
        status = client.post("/v1/config/reload").json()["m"]["model_version_status"][0]["status"]
        return status["error_message"], ok(client.post("/v2/repository/index"))[0]["reason"]

    (models / "config.json").write_text(text)
    with local_server(models) as client:
        assert cause in refusal(infer(client, "m", tensor([0])), 503)
        assert reload_with(pinned_with()) == ("OK", "")
        assert all(cause in said for said in reload_with(text))
        assert data_of(infer(client, "m", tensor([0]))) == [1]


def test_while_the_file_is_broken_only_models_that_it_may_be_about_wait(models):
    for name in ("plain", "named"):
        place(adder(), models / name / "1")
    with local_server(models) as client:
        (models / "config.json").write_text('{"model_config_list": [{"config": {"name": "named", "mean": 3,}}]}')
        place(adder(), models / "new/1")
        client.post("/v1/config/reload")
        assert [client.get(f"/v2/models/{name}").status_code for name in ("plain", "named", "new")] == [200, 503, 503]


def test_a_file_that_is_emptied_as_it_is_saved_drops_no_pin(models):
    for number in (1, 2):
        place(adder(number), models / f"m/{number}")
    configure(models, PINNED)
    with local_server(models) as client:
        (models / "config.json").write_text("")
        assert "is empty" in client.post("/v1/config/reload").text
        assert data_of(infer(client, "m", tensor([0]))) == [1]


def test_a_model_that_is_called_before_the_next_poll_has_its_options(models):
    with local_server(models) as client:
        for number in (1, 2):
            place(adder(number), models / f"m/{number}")
        configure(models, PINNED)
        assert data_of(infer(client, "m", tensor([0]))) == [1]
