import asyncio
import json
import queue
import subprocess
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import tritonclient.grpc as triton
import tritonclient.grpc.aio as triton_async
from google.protobuf import descriptor_pb2, descriptor_pool
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

DESCRIPTORS = Path(__file__).parents[2] / "service/grpc/descriptors.binpb"
ARRAYS = {
    "boolean": np.array([[True], [False]]),
    **{
        f"{kind[0]}{bits}": np.array([np.iinfo(f"{kind}{bits}").min, np.iinfo(f"{kind}{bits}").max], f"{kind}{bits}")
        for kind in ("int", "uint")
        for bits in (8, 16, 32, 64)
    },
    **{f"f{bits}": np.array([0.1, np.nan, np.inf, -np.inf], f"float{bits}") for bits in (16, 32, 64)},
    "bf16": np.array([1.5, -3e38], ml_dtypes.bfloat16),
    "string": np.array([b"", b"\xff", "größe".encode()], object),
}


@pytest.fixture
def client(server):
    with triton.InferenceServerClient(server.grpc_address) as client:
        yield client


def feed(array, name="x"):
    return triton.InferInput(name, array.shape, np_to_triton_dtype(array.dtype)).set_data_from_numpy(array)


def test_our_descriptors_load_beside_tritons_and_agree_with_them():
    pool = descriptor_pool.DescriptorPool()
    for file in descriptor_pb2.FileDescriptorSet.FromString(DESCRIPTORS.read_bytes()).file:
        pool.Add(file)
    only_ours = set()

    def compare(ours, theirs):
        for field in ours.fields:
            if not (other := theirs.fields_by_name.get(field.name)):
                only_ours.add(f"{ours.name}.{field.name}")
                continue
            assert (field.number, field.type, field.is_repeated) == (other.number, other.type, other.is_repeated)
            if field.enum_type:
                assert [(x.name, x.number) for x in field.enum_type.values] == [
                    (x.name, x.number) for x in other.enum_type.values
                ]
            if field.message_type:
                compare(field.message_type, other.message_type)

    theirs = triton.service_pb2.DESCRIPTOR.services_by_name["GRPCInferenceService"].methods_by_name
    for method in pool.FindServiceByName("inference.GRPCInferenceService").methods:
        compare(method.input_type, theirs[method.name].input_type)
        compare(method.output_type, theirs[method.name].output_type)
    kserves = {"Load": ("model_name", "isLoaded"), "Unload": ("model_name", "isUnloaded")}
    assert only_ours == {f"RepositoryModel{call}Response.{name}" for call, names in kserves.items() for name in names}


def test_health_and_metadata(client):
    assert (client.is_server_live(), client.is_server_ready()) == (True, True)
    assert [client.is_model_ready(*model) for model in (["shift"], ["shift", "2"], ["no"])] == [True, False, False]
    assert client.get_server_metadata().name == "twinfer"
    assert client.get_model_metadata("convnet", "1").outputs[0].shape == [-1, 10]
    (image,) = client.get_model_config("convnet", as_json=True)["config"]["input"]
    assert (image["data_type"], image["dims"]) == ("TYPE_FP32", ["-1", "3", "-1", "-1"])


@pytest.mark.parametrize(
    ("element_type", "array"),
    [*ARRAYS.items(), ("f32", np.array(3, np.float32)), ("f32", np.zeros((2, 0), np.float32))],
)
def test_every_datatype_comes_back_intact(client, echo, element_type, array):
    np.testing.assert_array_equal(client.infer(echo(element_type), [feed(array)]).as_numpy("y"), array, strict=True)


@pytest.mark.parametrize("algorithm", [None, "gzip", "deflate"])
def test_options_compression_and_errors(client, echo, algorithm):
    options = {"compression_algorithm": algorithm, "priority": 1, "timeout": 10**8, "client_timeout": 100}
    array = np.arange(1_000_000)
    result = client.infer(echo("i64"), [feed(array)], request_id="7", parameters={"device": "CPU"}, **options)
    assert (result.get_response().id, result.get_response().parameters["device"].string_param) == ("7", "CPU")
    np.testing.assert_array_equal(result.as_numpy("y"), array)
    with pytest.raises(InferenceServerException, match=r"INVALID_ARGUMENT.*no input 'z'"):
        client.infer(echo("i64"), [feed(array, "z")], **options)


def test_classification(client, echo):
    outputs = [triton.InferRequestedOutput("y", class_count=2)]
    result = client.infer(echo("f32"), [feed(np.array([[0.25, 2, 1]], np.float32))], outputs=outputs)
    assert result.as_numpy("y").tolist() == [[b"2.0:1", b"1.0:2"]]


def test_a_stream_of_sequences_and_its_statistics(client):
    answers = queue.Queue()
    client.start_stream(lambda result, error: answers.put(str(error) if error else result.as_numpy("total").item()))
    for n in range(1, 4):
        for identity, value in ((5, n), ("five", 10 * n)):
            marks = {"sequence_start": n == 1, "sequence_end": n == 3, "enable_empty_final_response": True}
            client.async_stream_infer("running-sum", [feed(np.array([value]))], sequence_id=identity, **marks)
        client.async_stream_infer("no", [feed(np.array([n]))])
    client.stop_stream()
    error = "there is no model 'no'"
    assert list(answers.queue) == [1, 10, error, 3, 30, error, 6, 60, error]
    (statistics,) = client.get_inference_statistics("running-sum").model_stats
    assert statistics.inference_count == statistics.inference_stats.success.count == 6


def test_the_repository(client, echo_xml):
    config = json.dumps({"shape": "(1,2)", "max_batch_size": 4, "dynamic_batching": {}})
    client.load_model("loaded", config=config, files={"file:1/any.xml": echo_xml("i64")})
    loaded = client.get_model_config("loaded").config
    assert (loaded.input[0].dims, loaded.max_batch_size, loaded.HasField("dynamic_batching")) == ([2], 4, True)
    client.unload_model("loaded")
    assert ("loaded", "UNAVAILABLE") in [(x.name, x.state) for x in client.get_model_repository_index().models]
    client.load_model("loaded")
    assert client.is_model_ready("loaded")


def test_the_asyncio_client(server, echo):
    async def requests():
        for n in range(3):
            yield {"model_name": name, "inputs": [feed(np.array([n]))]}

    async def calls():
        async with triton_async.InferenceServerClient(server.grpc_address) as client:
            assert (await client.infer(name, [feed(np.array([9]))])).as_numpy("y").tolist() == [9]
            return [result.as_numpy("y").item() async for result, _ in client.stream_infer(requests())]

    name = echo("i64")
    assert asyncio.run(calls()) == [0, 1, 2]


def test_kserves_client(server, echo):
    """It runs in a process of its own, since its descriptors and tritonclient's clash with each other."""
    script = Path(__file__).with_name("kserve_grpc_calls.py")
    names = [echo(element_type) for element_type in ("u64", "i8", "f32", "boolean", "string")]
    subprocess.run([sys.executable, script, server.grpc_address, *names], check=True)
