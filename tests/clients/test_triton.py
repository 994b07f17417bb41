import asyncio
import json

import ml_dtypes
import numpy as np
import pytest
import tritonclient.http as triton
import tritonclient.http.aio as triton_async
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

ARRAYS = {
    "boolean": np.array([[True], [False]]),
    **{
        f"{kind[0]}{bits}": np.array([np.iinfo(f"{kind}{bits}").min, np.iinfo(f"{kind}{bits}").max], f"{kind}{bits}")
        for kind in ("int", "uint")
        for bits in (8, 16, 32, 64)
    },
    **{f"f{bits}": np.array([0.1, np.nan, np.inf, -np.inf], f"float{bits}") for bits in (16, 32, 64)},
    "string": np.array([b"", "größe".encode()], object),
}


@pytest.fixture
def client(server):
    with triton.InferenceServerClient(server.url.removeprefix("http://"), concurrency=4) as client:
        yield client


def feed(array, name="x", binary=True):
    return triton.InferInput(name, array.shape, np_to_triton_dtype(array.dtype)).set_data_from_numpy(array, binary)


def test_health_and_metadata(client):
    assert (client.is_server_live(), client.is_server_ready()) == (True, True)
    assert [client.is_model_ready(*model) for model in (["shift"], ["shift", "1"], ["shift", "2"], ["no"])] == [
        True,
        True,
        False,
        False,
    ]
    assert "binary_tensor_data" in client.get_server_metadata()["extensions"]
    assert client.get_model_metadata("convnet", "1")["outputs"][0]["shape"] == [-1, 10]
    (image,) = client.get_model_config("convnet")["input"]
    assert (image["data_type"], image["dims"]) == ("TYPE_FP32", [-1, 3, -1, -1])


@pytest.mark.parametrize("binary", [True, False], ids=["binary", "json"])
@pytest.mark.parametrize("element_type", ARRAYS)
def test_every_datatype_comes_back_intact(client, echo, element_type, binary):
    array, outputs = ARRAYS[element_type], [triton.InferRequestedOutput("y", binary)]
    answer = client.infer(echo(element_type), [feed(array, binary=binary)], outputs=outputs).as_numpy("y")
    if element_type == "string" and not binary:
        answer = np.array([text.encode() for text in answer], object)
    np.testing.assert_array_equal(answer, array, strict=True)


@pytest.mark.parametrize("array", [np.float32(3).reshape(()), np.zeros((2, 0), np.float32)], ids=["scalar", "empty"])
@pytest.mark.parametrize("binary", [True, False], ids=["binary", "json"])
def test_scalars_and_empty_tensors(client, echo, array, binary):
    answer = client.infer(echo("f32"), [feed(np.asarray(array), binary=binary)]).as_numpy("y")
    assert (answer.shape, answer.tolist()) == (array.shape, array.tolist())


def test_bf16(client, echo):
    array = np.array([1.5, -3e38], ml_dtypes.bfloat16)
    np.testing.assert_array_equal(client.infer(echo("bf16"), [feed(array)]).as_numpy("y"), array, strict=True)


@pytest.mark.parametrize("algorithm", ["gzip", "deflate"])
def test_compression_and_errors(client, echo, algorithm):
    array, options = np.arange(5000), {f"{side}_compression_algorithm": algorithm for side in ("request", "response")}
    result = client.infer(echo("i64"), [feed(array)], request_id="7", **options)
    assert (result.get_response()["id"], result.as_numpy("y").tolist()) == ("7", array.tolist())
    with pytest.raises(InferenceServerException, match="no input 'z'"):
        client.infer(echo("i64"), [feed(array, "z")], **options)


def test_sequences_scheduling_and_statistics(client):
    def add(value, **options):
        inputs = [feed(np.array([value]))]
        return client.infer("running-sum", inputs, priority=1, timeout=10**8, **options).as_numpy("total").item()

    assert [add(1, sequence_id=5, sequence_start=True), add(7, sequence_id="five", sequence_start=True)] == [1, 7]
    assert [add(2, sequence_id=5), add(3, sequence_id=5, sequence_end=True)] == [3, 6]
    (statistics,) = client.get_inference_statistics("running-sum")["model_stats"]
    assert statistics["inference_count"] == statistics["inference_stats"]["success"]["count"] == 4
    assert statistics in client.get_inference_statistics()["model_stats"]


def test_classification(client, echo):
    outputs = [triton.InferRequestedOutput("y", class_count=2)]
    result = client.infer(echo("f32"), [feed(np.array([[0.25, 2, 1]], np.float32))], outputs=outputs)
    assert result.as_numpy("y").tolist() == [[b"2.0:1", b"1.0:2"]]


def test_the_repository(client, echo_xml):
    config = json.dumps({"shape": "(1,2)", "max_batch_size": 4, "dynamic_batching": {}})
    client.load_model("loaded", config=config, files={"file:1/any.xml": echo_xml("i64")})
    assert client.get_model_config("loaded")["input"][0]["dims"] == [2]
    calls = [client.async_infer("loaded", [feed(np.array([[n, n]]))]) for n in range(8)]
    assert [call.get_result().as_numpy("y").tolist() for call in calls] == [[[n, n]] for n in range(8)]
    client.unload_model("loaded")
    assert {
        "name": "loaded",
        "version": "1",
        "state": "UNAVAILABLE",
        "reason": "unloaded",
    } in client.get_model_repository_index()
    client.load_model("loaded")
    assert client.is_model_ready("loaded")


def test_the_asyncio_client(server, echo):
    async def calls():
        async with triton_async.InferenceServerClient(server.url.removeprefix("http://")) as client:
            assert (await client.get_model_metadata(name))["name"] == name
            assert await client.get_model_repository_index()
            for binary, algorithm in ((True, None), (False, None), (True, "gzip")):
                options = {f"{side}_compression_algorithm": algorithm for side in ("request", "response")}
                result = await client.infer(name, [feed(ARRAYS["u64"], binary=binary)], **options)
                assert result.as_numpy("y").tolist() == [0, 2**64 - 1]
            with pytest.raises(InferenceServerException, match="no model 'no'"):
                await client.infer("no", [feed(ARRAYS["u64"])])

    name = echo("u64")
    asyncio.run(calls())
