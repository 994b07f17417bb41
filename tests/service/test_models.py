import io
import json
import re
import zipfile
from base64 import b64encode

import pytest
from building import layer, model
from serving import adder, data_of, echo, files_of, infer, local_server, ok, place, refusal, tensor, upload

from twinfer.runtime import limits
from twinfer.runtime.boundary import parameter
from twinfer.runtime.dtypes import DType
from twinfer.runtime.graph import Extent

URL = "/v2/models/m/versions"
FILES = files_of(adder(7))


def added(client, name="m"):
    return data_of(infer(client, name, tensor([0])))[0]


def zipped(members):
    with zipfile.ZipFile(file := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return file.getvalue()


def index(client):
    return {(e["name"], e["version"]): e["reason"] or e["state"] for e in ok(client.post("/v2/repository/index"))}


def load(client, name="m", **parameters):
    return client.post(f"/v2/repository/models/{name}/load", json={"parameters": parameters})


def inline(version, graph):
    return {f"file:{version}/net.{suffix}": b64encode(content).decode() for suffix, content in files_of(graph).items()}


def test_versions_survive_a_restart_and_go_with_a_delete(models):
    with local_server(models) as client:
        assert [upload(client, "m", adder(amount))["versions"] for amount in (1, 2)] == [["1"], ["1", "2"]]
    assert sorted(str(path.relative_to(models)) for path in models.glob("m/*/*.xml")) == [
        "m/1/model.xml",
        "m/2/model.xml",
    ]
    with local_server(models) as client:
        assert ok(client.get("/v2/models")) == {"models": [{"name": "m", "versions": ["1", "2"]}]}
        assert [added(client), added(client, "m/versions/1")] == [2, 1]
        ok(client.delete("/v2/models/m"))
        assert "no model 'm'" in refusal(client.get("/v2/models/m"), 404)
        assert "no model 'm'" in refusal(client.delete("/v2/models/m"), 404)
        assert not any(path.is_file() for path in models.rglob("*"))
        upload(client, "m", adder(3))
        assert added(client) == 3


def test_metadata_marks_dynamic_dimensions_and_unknown_ranks(client):
    (bounded,) = upload(client, "a", echo(DType.bf16, (2, Extent(1, 8))))["inputs"]
    assert (bounded["datatype"], bounded["shape"], bounded["declared_shape"]) == ("BF16", [2, -1], "[2,1..8]")
    assert upload(client, "b", echo(DType.string))["outputs"][0]["shape"] == [-2]


@pytest.mark.parametrize(
    "parts",
    [
        {"xml": ("../../evil name.XML", FILES["xml"]), "bin": ("weights", FILES["bin"])},
        [("file", ("NET.BIN", FILES["bin"])), ("file", ("NET.XML", FILES["xml"]))],
        {"xml": FILES["xml"].decode().replace("\n", "\r\n").encode("utf-8-sig"), "bin": FILES["bin"]},
        {"xml": FILES["xml"].decode().replace("utf-8", "utf-16").encode("utf-16"), "bin": FILES["bin"]},
        {
            "zip": zipped(
                {"../d/A.XML": FILES["xml"], "d/b.Bin": FILES["bin"], "__MACOSX/d/._A.XML": b"", "README": b""}
            )
        },
        {"xml": zipped({"a.xml": FILES["xml"], "a.bin": FILES["bin"], "other.bin": b"?"})},
    ],
    ids=["any names", "by extension", "bom and crlf", "utf-16", "zip", "zip as xml"],
)
def test_files_as_people_have_them(client, models, parts):
    ok(client.post(URL, files=parts), 201)
    assert added(client) == 7
    stored = sorted(str(path.relative_to(models)) for path in models.parent.rglob("*") if path.is_file())
    assert stored == ["m/1/model.bin", "m/1/model.xml"]


@pytest.mark.parametrize(
    ("parts", "cause"),
    [
        ({"bin": FILES["bin"]}, "no `xml` part"),
        ({"xml": FILES["xml"]}, "bin"),
        ({**FILES, "xml": FILES["xml"].replace(b'type="Add"', b'type="Frobnicate"')}, "Frobnicate"),
        ({**FILES, "photo": b""}, "unknown part 'photo'"),
        ([("xml", b"a"), ("xml", b"b")], "more than one .xml"),
        ({"zip": b"PK\3\4 and no more"}, "zip cannot be read"),
        ({"zip": zipped({"a.xml": b"", "b.xml": b""})}, "one .xml file"),
        ({**FILES, "config": b'{"shape": "(1,x)"}'}, "option 'shape'"),
    ],
)
def test_a_refused_upload_names_the_cause_and_stores_nothing(client, models, parts, cause):
    assert cause in refusal(client.post(URL, files=parts))
    assert [path.name for path in models.rglob("*")] == [".staging"]


def test_shapes_that_do_not_fit_are_refused_at_upload(client):
    a, b = parameter("a", DType.f32, (4,)), parameter("b", DType.f32, (1,))
    xml = files_of(model([a, b], layer("Add", a, b, name="sum")))["xml"].replace(b'shape="1"', b'shape="3"')
    assert "'sum'" in refusal(client.post(URL, files={"xml": xml}))


def test_a_form_that_is_cut_short_or_is_none_is_refused(client):
    whole = client.build_request("POST", URL, files=FILES)
    kind = {"Content-Type": whole.headers["Content-Type"]}
    assert "closing boundary" in refusal(client.post(URL, content=whole.read()[:-45], headers=kind))
    assert "malformed" in refusal(client.post(URL, content=b"--nonsense\r\n\0", headers=kind))
    assert "not a form" in refusal(client.post(URL, content=FILES["xml"]))
    assert "cannot name a model" in refusal(client.post("/v2/models/%2E%2E/versions", files=FILES))


def test_uploads_are_bounded_before_and_after_unzipping(models):
    with local_server(models, max_upload="20KB") as client:
        assert "--max-upload" in refusal(client.post(URL, files={**FILES, "bin": bytes(30_000)}), 413)
        bomb = zipped({"a.xml": FILES["xml"], "a.bin": bytes(1_000_000)})
        assert "unpacks to" in refusal(client.post(URL, files={"zip": bomb}), 413)


def test_a_damaged_version_affects_only_itself(models):
    for folder in ("m/1", "m/2", "broken/1"):
        place(adder(), models / folder)
    for folder in ("m/2", "broken/1"):
        (models / folder / "model.bin").write_bytes(b"?")
    with local_server(models) as client:
        assert ok(infer(client, "m", tensor([0])))["model_version"] == "1"
        assert "truncated" in refusal(client.get("/v2/models/broken/ready"), 503)
        assert "truncated" in index(client)["m", "2"]
        assert len(ok(client.post("/v2/repository/index", json={"ready": True}))) == 1
        ok(client.delete("/v2/models/broken"))
        place(adder(5), models / "m/2")
        ok(client.post("/v1/config/reload"), 201)
        assert added(client) == 5


def test_servers_that_share_a_folder_see_each_others_changes(models):
    with local_server(models) as one, local_server(models) as other:
        upload(one, "m", adder(1))
        assert added(other) == 1
        assert upload(other, "m", adder(2))["version"] == "2"
        assert added(one, "m/versions/2") == added(one) == 2
        ok(one.delete("/v2/models/m"))
        upload(one, "m", adder(3))
        ok(other.post("/v1/config/reload"), 201)
        assert added(other) == 3


def test_unload_keeps_the_files_and_load_serves_them_again(client):
    upload(client, "m", adder())
    ok(client.post("/v2/repository/models/m/unload"))
    assert "unloaded" in refusal(client.get("/v2/models/m/ready"), 404)
    assert index(client) == {("m", "1"): "unloaded"}
    ok(load(client))
    assert added(client) == 1
    assert "no model 'other'" in refusal(load(client, "other"), 404)


def test_load_with_files_never_overwrites_a_version(client):
    assert ok(load(client, config="{}", **inline(3, adder(1))))["versions"] == ["3"]
    assert ok(load(client, **inline(1, adder(2))))["versions"] == ["3", "4"]
    assert [added(client), added(client, "m/versions/3")] == [2, 1]
    assert "XML" in refusal(load(client, **inline(5, adder()), **{"file:6/a.xml": b64encode(b"<").decode()}))
    assert "file:<version>" in refusal(load(client, **{"file:../a.xml": ""}))
    assert ok(client.get("/v2/models/m"))["versions"] == ["3", "4"]


def test_load_with_a_config_that_does_not_suit_changes_nothing(client):
    upload(client, "m", adder())
    assert ok(load(client, config=json.dumps({"shape": "(4)"})))["inputs"][0]["shape"] == [4]
    assert "'z'" in refusal(load(client, config=json.dumps({"shape": {"z": "(1)"}})))
    assert ok(client.get("/v2/models/m"))["inputs"][0]["shape"] == [4]
    assert ok(load(client))["inputs"][0]["shape"] == [-1]


def test_the_deepest_rt_info_that_a_file_may_have_is_served(client):
    nested = b"<a>" * (limits.XML_DEPTH - 4) + b'<b value="1"/>' + b"</a>" * (limits.XML_DEPTH - 4)
    xml = re.sub(rb"<rt_info />\s*</net>", b"<rt_info>" + nested + b"</rt_info></net>", FILES["xml"])
    assert "a" in ok(client.post(URL, files={**FILES, "xml": xml}), 201)["rt_info"]


def test_a_versions_own_config_cannot_set_the_policy(client):
    (warning,) = upload(client, "m", adder(), version_policy={"latest": {}})["warnings"]
    assert "'version_policy' is not honoured" in warning


@pytest.mark.parametrize(("xml", "weights"), [("net.xml", "other.bin"), ("FP16/net.xml", "FP32/net.bin")])
def test_a_zipped_bin_that_is_not_named_like_the_xml_is_a_warning(client, xml, weights):
    (warning,) = ok(client.post(URL, files={"zip": zipped({xml: FILES["xml"], weights: FILES["bin"]})}), 201)[
        "warnings"
    ]
    assert f"{weights!r} is taken as the weights of {xml!r}" in warning


def test_a_tokenizers_bin_is_never_taken_for_the_models(client):
    members = {"openvino_model.xml": FILES["xml"], "openvino_tokenizer.xml": b"", "openvino_tokenizer.bin": bytes(8)}
    assert "bin file 'model.bin' is missing" in refusal(client.post(URL, files={"zip": zipped(members)}))


@pytest.mark.parametrize(("config", "size"), [({"batch_size": 4}, 4), ({"batch_size": 4, "model_type": "bert"}, -1)])
def test_a_zipped_config_holds_options_unless_an_exporter_wrote_it(client, config, size):
    members = {"d/net.xml": FILES["xml"], "d/net.bin": FILES["bin"], "d/config.json": json.dumps(config)}
    assert ok(client.post(URL, files={"zip": zipped(members)}), 201)["inputs"][0]["shape"] == [size]


def test_a_slip_in_a_key_is_refused_in_an_upload_and_named_in_what_is_stored(client, models):
    assert "'batch_size'" in refusal(client.post(URL, files={**FILES, "config": b'{"batchsize": 2}'}))
    upload(client, "m", adder())
    (models / "m/1/config.json").write_text('{"batchsize": 2}')
    assert ok(load(client))["warnings"] == ["option 'batchsize' is not honoured"]


def test_one_version_can_be_deleted_served_or_not(client, models):
    for amount in (1, 2):
        upload(client, "add", adder(amount))
    (broken := models / "add/3").mkdir()
    (broken / "model.xml").write_text("<net")
    assert ok(client.delete("/v2/models/add/versions/3")) == {"deleted": "add", "version": "3"}
    for version in ("3", "01", "..%2Fadd", "latest"):
        assert client.delete(f"/v2/models/add/versions/{version}").status_code in (404, 405)
    assert data_of(infer(client, "add", tensor([0]))) == [2]
    ok(client.delete("/v2/models/add/versions/2"))
    assert data_of(infer(client, "add", tensor([0]))) == [1]
    ok(client.delete("/v2/models/add/versions/1"))
    assert not (models / "add").exists()
    place(adder(), models / "flat")
    ok(client.delete("/v2/models/flat/versions/1"))
    assert ok(client.post("/v2/repository/index")) == []
