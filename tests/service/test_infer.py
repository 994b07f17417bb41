import gzip
import io
import json
import zlib
from base64 import b64encode

import numpy as np
import pytest
from building import layer, model
from PIL import Image
from serving import ANY, adder, data_of, echo, files_of, infer, local_server, ok, refusal, tensor, upload

from twinfer.runtime.boundary import constant, parameter
from twinfer.runtime.dtypes import DType
from twinfer.service import examples
from twinfer.service.schemas.inference import InferReply

LENGTH = "Inference-Header-Content-Length"
URL = "/v2/models/m/infer"


def post_binary(client, request, payload):
    text = json.dumps(request).encode()
    return client.post(URL, content=text + payload, headers={LENGTH: str(len(text))})


def split(reply):
    size = int(reply.headers[LENGTH])
    return json.loads(reply.content[:size]), reply.content[size:]


def test_the_reply_is_the_protocols(client):
    upload(client, "m", examples.shift())
    inputs = [tensor([40, 56], "u64", name="bits"), tensor([1, 255], "UINT64")]
    reply = ok(client.post(URL, content=json.dumps({"id": "7", "inputs": inputs, "model_name": "ignored"})))
    assert reply == {
        "id": "7",
        "model_name": "m",
        "model_version": "1",
        "parameters": {"device": "REF", "fallback_layers": 0},
        "outputs": [tensor([1 << 40, 255 << 56], "UINT64", name="shifted"), tensor([2], name="shape")],
    }
    InferReply.model_validate(reply)
    assert data_of(infer(client, "m", *inputs, outputs=[{"name": "shape"}], device="ref")) == [2]


@pytest.mark.parametrize(
    ("inputs", "options", "cause"),
    [
        ([tensor([1], name="z")], {}, "no input 'z'"),
        ([], {}, "missing input 'x'"),
        ([tensor([1]), tensor([1])], {}, "twice"),
        ([tensor([1], "INT32")], {}, "input 'x' has datatype INT32, but the model takes INT64"),
        ([tensor([1], "LONG")], {}, "unknown datatype 'LONG'"),
        ([tensor([1], shape=[1, 1])], {}, "input 'x' has shape [1,1]"),
        ([tensor([1], shape=[2])], {}, "tensor 'x': data has 1 elements"),
        ([{"name": "x"}], {}, "inputs[0].shape: Field required"),
        ([tensor([1])], {"device": "TPU"}, "unknown device 'TPU'"),
        ([tensor([1])], {"device": "REF.3"}, "no device REF.3"),
        ([tensor([1])], {"outputs": [{"name": "z"}]}, "no output 'z'"),
        ([tensor([1])], {"outputs": [{"name": "y0", "parameters": {"datatype": "INT8"}}]}, "cannot be sent as INT8"),
        ([tensor([1])], {"sequence_start": True}, "need a sequence_id"),
    ],
)
def test_a_bad_call_is_told_why(client, inputs, options, cause):
    upload(client, "m", adder())
    assert cause in refusal(infer(client, "m", *inputs, **options))


def test_every_error_has_the_one_shape(client):
    upload(client, "m", adder())
    assert "line 2 column 1" in refusal(client.post(URL, content='{"inputs":\n'))
    assert "JSON object" in refusal(client.post(URL, content="[]"))
    assert "'other'" in refusal(infer(client, "other"), 404)
    assert "no version '2'" in refusal(infer(client, "m/versions/2"), 404)
    assert "/v3" in refusal(client.get("/v3"), 404)
    assert "Not Allowed" in refusal(client.get(URL), 405)


def test_complex_tensors_keep_their_logical_shape(client):
    upload(client, "m", echo(DType.f32))
    given = tensor([[1, 2], [3, 4]], "COMPLEX64", [1, 2])
    assert ok(infer(client, "m", given))["outputs"] == [tensor([1, 2, 3, 4], "FP32", [1, 2, 2], "y0")]
    as_pairs = [{"name": "y0", "parameters": {"datatype": "COMPLEX64"}}]
    assert ok(infer(client, "m", given, outputs=as_pairs))["outputs"] == [given | {"name": "y0"}]
    assert "does not end in 2" in refusal(infer(client, "m", tensor([1, 2, 3], "FP32"), outputs=as_pairs))


def test_binary_and_json_tensors_mix_both_ways(client):
    upload(client, "m", examples.shift())
    x = {"name": "x", "datatype": "UINT64", "shape": [2], "parameters": {"binary_data_size": 16}}
    request = {
        "inputs": [tensor([1, 63], "UINT64", name="bits"), x],
        "outputs": [{"name": "shape", "parameters": {"binary_data": False}}, {"name": "shifted"}],
        "parameters": {"binary_data_output": True},
    }
    payload = np.array([3, 1], np.uint64).tobytes()
    reply, rest = split(post_binary(client, request, payload))
    assert [output.get("data") for output in reply["outputs"]] == [[2], None]
    assert reply["outputs"][1]["parameters"] == {"binary_data_size": 16}
    assert np.frombuffer(rest, np.uint64).tolist() == [6, 1 << 63]
    assert "takes 16 bytes, but only 15" in refusal(post_binary(client, request, payload[1:]))
    assert "1 bytes at the end" in refusal(post_binary(client, request, payload + b"!"))
    assert "body has 2 bytes" in refusal(client.post(URL, content="{}", headers={LENGTH: "3"}))


def test_a_bare_tensor_needs_no_json(client):
    upload(client, "m", adder(shape=(ANY, 2)))
    reply, rest = split(client.post(URL, content=np.arange(6).tobytes(), headers={LENGTH: "0"}))
    assert (reply["outputs"][0]["shape"], rest) == ([3, 2], np.arange(1, 7).tobytes())


def test_large_tensors_take_the_threaded_path(client):
    upload(client, "m", adder())
    assert data_of(infer(client, "m", tensor(list(range(50_000))))) == list(range(1, 50_001))


@pytest.mark.parametrize(("encoding", "compress"), [("gzip", gzip.compress), ("deflate", zlib.compress)])
def test_compression(client, encoding, compress):
    upload(client, "m", adder())
    body = compress(json.dumps({"inputs": [tensor([1])]}).encode())
    headers = {"Content-Encoding": encoding, "Accept-Encoding": encoding}
    reply = client.post(URL, content=body, headers=headers)
    assert (data_of(reply), reply.headers["Content-Encoding"]) == ([2], encoding)
    cut = client.post(URL, content=body[:-5], headers=headers)
    assert "cut short" in refusal(cut)
    assert "Content-Encoding" not in cut.headers
    assert "not valid" in refusal(client.post(URL, content="{}{}", headers=headers))
    assert "'br'" in refusal(client.post(URL, content=body, headers={"Content-Encoding": "br"}), 415)


def test_bodies_are_bounded_before_and_after_decompression(models):
    with local_server(models, max_body="10KB") as client:
        upload(client, "m", adder())
        assert "--max-body" in refusal(client.post(URL, content=bytes(10_001)), 413)
        assert "--max-body" in refusal(client.post(URL, content=iter([bytes(6000)] * 2)), 413)
        bomb = client.post(URL, content=gzip.compress(bytes(5_000_000)), headers={"Content-Encoding": "gzip"})
        assert "decompressed" in refusal(bomb, 413)


@pytest.mark.parametrize("device", ["REF", "CPU"])
@pytest.mark.parametrize("folded", [False, True])
def test_a_tiny_model_cannot_demand_a_terabyte(client, device, folded):
    x, huge = parameter("x", DType.i64, (2,)), [10**6, 10**6]
    upload(client, "m", model([x], layer("Broadcast", constant("one", 1), huge if folded else x, name="bomb")))
    assert "limit" in refusal(infer(client, "m", tensor(huge), device=device))


def test_sequences_keep_their_own_state_even_across_a_new_version(client):
    def add(value, **parameters):
        return infer(client, "m", tensor([value]), **parameters)

    assert upload(client, "m", examples.running_sum())["stateful"]
    assert data_of(add(1, sequence_id=2**64 - 1, sequence_start=True)) == [1]
    assert data_of(add(10, sequence_id="b", sequence_start=True)) == [10]
    assert [data_of(add(5)), data_of(add(5, sequence_id=0))] == [[5], [5]]
    upload(client, "m", examples.running_sum())
    assert data_of(add(2, sequence_id=2**64 - 1, sequence_end=True)) == [3]
    assert data_of(add(20, sequence_id="b")) == [30]
    assert "not open" in refusal(add(1, sequence_id=2**64 - 1))
    assert ok(add(1, sequence_id="b", sequence_start=True))["model_version"] == "2"


def test_classification_gives_the_best_classes_with_their_labels(client):
    ok(client.post("/v2/models/m/versions", files=files_of(echo(DType.f32)) | {"labels": b"cat\r\ndog\r\n"}), 201)
    scores = tensor([0.1, 0.7, 0.2, "NaN", -1, 3], "FP32", [2, 3])
    (best,) = ok(infer(client, "m", scores, outputs=[{"name": "y0", "parameters": {"classification": 2}}]))["outputs"]
    assert best == tensor(["0.7:1:dog", "0.2:2", "3.0:2", "-1.0:1:dog"], "BYTES", [2, 2], "y0")


def picture(form, size=(2, 2)):
    Image.new("RGB", size, (250, 100, 0)).save(file := io.BytesIO(), form, quality=100)
    return file.getvalue()


@pytest.mark.parametrize("form", ["PNG", "JPEG"])
@pytest.mark.parametrize(
    ("shape", "pixels"), [((1, 1, 2, 3), [0, 100, 250] * 2), ((1, 3, 1, 2), [0, 0, 100, 100, 250, 250])]
)
def test_images_are_decoded_to_bgr_and_resized(client, form, shape, pixels):
    upload(client, "m", echo(DType.f32, shape))
    file, described = picture(form), {"inputs": [{"name": "x", "datatype": "BYTES", "shape": [1]}]}
    for reply in (
        post_binary(client, described, file),
        post_binary(client, described, len(file).to_bytes(4, "little") + file),
        infer(client, "m", tensor([b64encode(file).decode()], "BYTES")),
    ):
        assert data_of(reply) == pytest.approx(pixels, abs=2 * (form == "JPEG"))
    assert "not a JPEG or PNG" in refusal(infer(client, "m", tensor(["text"], "BYTES")))
    assert "element 0" in refusal(post_binary(client, described, file[:40]))


def test_images_are_bounded(client, monkeypatch):
    monkeypatch.setattr("twinfer.service.wire.images.MAX_PIXELS", 99)
    upload(client, "m", echo(DType.u8, (1, 1, 1, 3)))
    assert "limit of 99 pixels" in refusal(client.post(URL, content=picture("PNG", (10, 10)), headers={LENGTH: "0"}))


def test_json_is_bounded_by_its_count_of_values_both_ways(client, monkeypatch):
    x = parameter("x", DType.i64, (1,))
    upload(client, "m", model([x], layer("Broadcast", constant("one", 1), x)))
    monkeypatch.setattr("twinfer.service.documents.MAX_VALUES", 50)
    assert "50 JSON values" in refusal(infer(client, "m", tensor([0] * 51)))
    assert "ask for binary" in refusal(infer(client, "m", tensor([51])))
    assert split(infer(client, "m", tensor([51]), binary_data_output=True))[1] == np.ones(51, np.int64).tobytes()


@pytest.mark.parametrize(
    "text",
    [
        r'{"id": "\ud800", "inputs": []}',
        r'{"inputs": [{"name": "\ud800", "datatype": "i64", "shape": [0]}]}',
        r'{"inputs": [], "parameters": {"device": "\ud800", "sequence_id": "\ud800"}}',
    ],
)
def test_half_of_a_surrogate_pair_is_refused(client, text):
    upload(client, "m", model([], constant("one", 1)))
    assert refusal(client.post(URL, content=text))


def test_a_repeated_envelope_carries_nothing_over(client):
    def call(identity, values, **changes):
        return client.post(URL, json={"id": identity, "inputs": [tensor(values) | changes]})

    upload(client, "m", adder(1))
    replies = [ok(call(identity, [n])) for n, identity in enumerate(["a", "é", "", None])]
    assert [(r.get("id"), r["outputs"][0]["data"]) for r in replies] == [("a", [1]), ("é", [2]), ("", [3]), (None, [4])]
    assert "element 0 is 0.5" in refusal(call("a", [0.5]))
    assert "neither `data`" in refusal(call("a", [1], data=None))
    assert "not true or false" in refusal(call("a", [1], shape=[True]))
    assert "id: Input should be a valid string" in refusal(call(7, [1]))
    upload(client, "m", adder(1, dtype=DType.i32))
    assert "the model takes INT32" in refusal(call("a", [1]))
