"""gRPC calls of the real server, with grpcio alone. Stock clients are tried in tests/clients."""

import io
import json
import struct
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import numpy as np
import pytest
from google.protobuf import descriptor_pool
from grpc import StatusCode
from grpc_calls import InferRequest, Stub, integers_of, parameters_of, refused, request
from grpc_tools import protoc
from PIL import Image
from server_process import Server, until
from serving import adder, echo, files_of, ok, upload

from twinfer.runtime import packing
from twinfer.runtime.dtypes import DType
from twinfer.service.datatypes import datatype_of
from twinfer.service.errors import ErrorCode
from twinfer.service.grpc import protocol
from twinfer.service.grpc.edge import STATUSES


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    flags = "--grpc-port", "0", "--examples", "--device", "REF", "--max-body", "8MiB"
    with Server(tmp_path_factory.mktemp("grpc") / "models", *flags) as server:
        until(lambda: server.client.get("/v2/health/ready").is_success)
        upload(server.client, "add", adder())
        yield server


@pytest.fixture(scope="module")
def stub(server):
    with Stub(server.grpc_address) as stub:
        yield stub


@pytest.fixture
def echo_of(server):
    def find(dtype):
        if not server.client.get(f"/v2/models/echo-{dtype.name}").is_success:
            upload(server.client, f"echo-{dtype.name}", echo(dtype))
        return f"echo-{dtype.name}"

    return find


def test_the_descriptors_are_those_of_the_proto_files(tmp_path):
    folder = Path(protocol.__file__).parent
    arguments = [f"-I{folder}", f"--descriptor_set_out={tmp_path / 'set'}", "inference.proto", "health.proto"]
    assert protoc.main(["protoc", *arguments]) == 0
    assert (tmp_path / "set").read_bytes() == (folder / "descriptors.binpb").read_bytes(), "run `make proto`"


def test_the_default_pool_is_left_to_stock_clients():
    with pytest.raises(KeyError):
        descriptor_pool.Default().FindMessageTypeByName(InferRequest.DESCRIPTOR.full_name)


def test_health_and_metadata(stub):
    assert (stub.ServerLive({}).live, stub.ServerReady({}).ready, stub.Check({}).status) == (True, True, 1)
    assert "no service" in refused(StatusCode.NOT_FOUND, stub.Check, {"service": "other"})
    asked = [{"name": "add"}, {"name": "add", "version": "1"}, {"name": "add", "version": "2"}, {"name": "no"}, {}]
    assert [stub.ModelReady(model).ready for model in asked] == [True, True, False, False, False]
    assert "sequence" in stub.ServerMetadata({}).extensions
    metadata = stub.ModelMetadata({"name": "convnet"})
    assert (metadata.versions, metadata.outputs[0].datatype, metadata.outputs[0].shape) == (["1"], "FP32", [-1, 10])
    assert stub.ModelConfig({"name": "running-sum"}).config.HasField("sequence_batching")
    assert "no model 'no'" in refused(StatusCode.NOT_FOUND, stub.ModelMetadata, {"name": "no"})


@pytest.mark.parametrize("dtype", [dtype for dtype in DType if dtype is not DType.string], ids=str)
def test_raw_contents_come_back_bit_for_bit(stub, echo_of, dtype):
    octets = np.random.default_rng(0).integers(0, 2 if dtype is DType.boolean else 256, packing.byte_size(dtype, 24))
    data, name = octets.astype(np.uint8).tobytes(), datatype_of(dtype).name
    response = stub.ModelInfer(request(echo_of(dtype), data, name, [2, 12], id="größe"))
    assert (response.outputs[0].datatype, response.outputs[0].shape) == (name, [2, 12])
    assert (response.raw_output_contents, response.id, response.model_version) == ([data], "größe", "1")
    assert response.parameters["device"].string_param == "REF"
    assert stub.ModelConfig({"name": echo_of(dtype)}).config.input[0].name == "x"


@pytest.mark.parametrize(
    ("dtype", "field", "values"),
    [
        (DType.boolean, "bool_contents", [True, False]),
        (DType.i4, "int_contents", [-8, 7]),
        (DType.i8, "int_contents", [-128, 127]),
        (DType.i32, "int_contents", [-(2**31), 2**31 - 1]),
        (DType.i64, "int64_contents", [-(2**63), 2**63 - 1]),
        (DType.u16, "uint_contents", [0, 65535]),
        (DType.u32, "uint_contents", [0, 2**32 - 1]),
        (DType.u64, "uint64_contents", [0, 2**64 - 1]),
        (DType.f16, "fp32_contents", [65504, -np.inf, np.nan, -0.0]),
        (DType.bf16, "fp32_contents", [1.5, np.inf]),
        (DType.f32, "fp32_contents", [0.1, np.inf, np.nan]),
        (DType.f64, "fp64_contents", [0.1, 1e-310]),
        (DType.f32, "fp32_contents", []),
        (DType.i64, "int64_contents", range(100_000)),
    ],
)
def test_typed_contents_come_back_intact(stub, echo_of, dtype, field, values):
    response = stub.ModelInfer(request(echo_of(dtype), {field: values}, datatype_of(dtype).name, [len(values)]))
    assert response.raw_output_contents == [packing.pack(dtype, np.array(values, dtype.numpy)).tobytes()]


def test_strings_scalars_pairs_and_classes(stub, echo_of):
    strings = [b"", b"\xff\0"]
    raw = b"".join(struct.pack("<I", len(item)) + item for item in strings)
    for data in (raw, {"bytes_contents": strings}):
        assert stub.ModelInfer(request(echo_of(DType.string), data, "BYTES", [2])).raw_output_contents == [raw]
    scalar = stub.ModelInfer(request(echo_of(DType.i64), [7], shape=[]))
    assert (scalar.outputs[0].shape, integers_of(scalar)) == ([], [7])

    def output_of(**form):
        asked = request(echo_of(DType.f32), {"fp32_contents": [1, 4, 3, 2]}, "COMPLEX64", [2])
        name = stub.ModelMetadata({"name": asked.model_name}).outputs[0].name
        asked.outputs.add(name=name, parameters=parameters_of(form))
        response = stub.ModelInfer(asked)
        return response.outputs[0].datatype, response.outputs[0].shape, response.raw_output_contents[0]

    assert output_of(datatype="COMPLEX64", binary_data=False) == ("COMPLEX64", [2], struct.pack("<4f", 1, 4, 3, 2))
    assert output_of(classification=1) == ("BYTES", [2, 1], b"\5\0\0\0004.0:1\5\0\0\0003.0:0")


def test_an_image_in_bytes_contents(server, stub):
    upload(server.client, "pixels", echo(DType.u8, (1, 1, 2, 3)))
    Image.new("RGB", (2, 1), (1, 2, 3)).save(file := io.BytesIO(), "PNG")
    response = stub.ModelInfer(request("pixels", {"bytes_contents": [file.getvalue()]}, "BYTES", [1]))
    assert response.raw_output_contents == [bytes([3, 2, 1] * 2)]


def test_raw_and_typed_inputs_mix(stub):
    asked = request("shift", np.array([40], np.uint64).tobytes(), "UINT64", [1])
    asked.inputs[0].name = "bits"
    asked.inputs.insert(0, request("", {"uint64_contents": [3]}, "UINT64", [1]).inputs[0])
    assert integers_of(stub.ModelInfer(asked)) == [3 << 40]


def test_a_message_may_have_its_fields_in_any_order_and_fields_that_are_unknown(stub):
    head = InferRequest(model_name="add", id="first", inputs=request("", [0, 0]).inputs).SerializeToString()
    tail = InferRequest(id="last", raw_input_contents=[struct.pack("<2q", 5, 6)]).SerializeToString()
    for between in (b"", b"\x78\x01", b"\xa2\x06\x01x", b"\x7a\x01x" * 1000):
        for data, identity in ((head + between + tail, "last"), (tail + between + head, "first")):
            response = stub.ModelInfer(data)
            assert (response.id, integers_of(response)) == (identity, [6, 7])


@pytest.mark.parametrize(
    ("dtype", "data", "shape", "words"),
    [
        (DType.i8, {"int_contents": [1, 128]}, [2], "element 1 is 128"),
        (DType.f16, {"fp32_contents": [1e6]}, [1], "out of range"),
        (DType.i64, {"int_contents": [1]}, [1], "goes in int64_contents, not in int_contents"),
        (DType.i64, {"int64_contents": [1]}, [2], "has 1 elements"),
        (DType.i64, {}, [2], "neither int64_contents nor raw_input_contents"),
        (DType.i64, bytes(9), [1], "it has 9 bytes"),
        (DType.i64, bytes(8), [-1], "shape"),
        (DType.boolean, b"\2", [1], "BOOL takes 0 or 1"),
    ],
)
def test_contents_that_do_not_fit_are_refused(stub, echo_of, dtype, data, shape, words):
    asked = request(echo_of(dtype), data, datatype_of(dtype).name, shape)
    assert words in refused(StatusCode.INVALID_ARGUMENT, stub.ModelInfer, asked)


def test_malformed_requests_are_refused(stub):
    good = request("add", [1]).SerializeToString()
    for asked, words in [
        (good[:-1], "not a well-formed ModelInferRequest"),
        (good + b"\x3a" + b"\xff" * 12, "not a well-formed"),
        (good + b"\x3a", "not a well-formed"),
        (good + b"\x1a\x01\xff", "id is not UTF-8"),
        (good + b"\x3a\x00", "raw_input_contents has 2 entries"),
        (request("add", [1], "FP64"), "the model takes INT64"),
        (request("add", [1], device="TPU"), "unknown device"),
        (request("add", [1], priority=-1), "priority"),
        (request("add", [1], "é" * 20_000), "unknown datatype"),
    ]:
        assert words in refused(StatusCode.INVALID_ARGUMENT, stub.ModelInfer, asked)
    assert "not a well-formed" in refused(StatusCode.INVALID_ARGUMENT, stub.ModelReady, b"\xff")
    assert set(STATUSES) == set(ErrorCode)


@pytest.mark.parametrize("compression", [grpc.Compression.NoCompression, grpc.Compression.Gzip])
def test_max_body_is_the_limit_and_not_grpcs_4_mib(stub, compression):
    large = np.zeros(1_000_000, np.int64)
    assert sum(integers_of(stub.ModelInfer(request("add", large), compression=compression))) == len(large)
    too_large = request("add", np.zeros(1_100_000, np.int64))
    message = refused(StatusCode.RESOURCE_EXHAUSTED, stub.ModelInfer, too_large, compression=compression)
    assert "larger than max" in message


def test_concurrent_callers_get_their_own_answers(stub):
    with ThreadPoolExecutor(8) as pool:
        responses = list(pool.map(stub.ModelInfer, (request("add", [n], id=str(n)) for n in range(64))))
    assert [(response.id, integers_of(response)) for response in responses] == [(str(n), [n + 1]) for n in range(64)]


def test_a_stream_keeps_the_order_of_its_sequences_and_survives_errors(stub):
    steps = [
        request("running-sum", [n], id=str(n), sequence_id=[7, "7"][n % 2], sequence_start=n < 2, priority=200 - n)
        for n in range(200)
    ]
    responses = list(stub.ModelStreamInfer(iter([*steps[:9], b"\xff", request("no", [1], id="lost"), *steps[9:]])))
    garbled, lost = responses.pop(9), responses.pop(9)
    assert "well-formed" in garbled.error_message
    assert (lost.error_message, lost.infer_response.id) == ("there is no model 'no'", "lost")
    assert lost.infer_response.parameters["status"].string_param == "NOT_FOUND"
    answers = [(response.infer_response.id, *integers_of(response.infer_response)) for response in responses]
    assert answers == [(str(n), sum(range(n % 2, n + 1, 2))) for n in range(200)]


def test_the_requests_of_one_stream_run_side_by_side(server, stub):
    delay = {"max_queue_delay_microseconds": 60_000_000}
    upload(server.client, "pairs", adder(), max_batch_size=2, dynamic_batching=delay)
    responses = stub.ModelStreamInfer(iter([request("pairs", [1]), request("pairs", [2])]))
    assert [integers_of(response.infer_response) for response in responses] == [[2], [3]]
    (statistics,) = stub.ModelStatistics({"name": "pairs"}).model_stats
    assert (statistics.inference_count, statistics.execution_count) == (2, 1)


def test_the_repository(server, stub):
    files = {f"file:1/any.{suffix}": content for suffix, content in files_of(adder(5)).items()}
    config = json.dumps({"max_batch_size": 4})
    stub.RepositoryModelLoad({"model_name": "loaded", "parameters": parameters_of(files | {"config": config})})
    assert integers_of(stub.ModelInfer(request("loaded", [1]))) == [6]
    assert stub.ModelConfig({"name": "loaded"}).config.max_batch_size == 4
    stub.RepositoryModelUnload({"model_name": "loaded"})
    assert "unloaded" in refused(StatusCode.NOT_FOUND, stub.ModelInfer, request("loaded", [1]))
    assert ("loaded", "unloaded") in [(entry.name, entry.reason) for entry in stub.RepositoryIndex({}).models]
    assert "loaded" not in [entry.name for entry in stub.RepositoryIndex({"ready": True}).models]
    assert stub.RepositoryModelLoad({"repository_name": "loaded"}).isLoaded  # this is KServe's form
    assert ok(server.client.get("/v2/models/loaded/ready"))["ready"]
    wrong = {"model_name": "loaded", "parameters": parameters_of({"config": 1})}
    assert "must be a string" in refused(StatusCode.INVALID_ARGUMENT, stub.RepositoryModelLoad, wrong)


def test_request_ids_the_log_and_metrics(server, stub):
    _, call = stub.ServerLive.with_call({})
    assert dict(call.trailing_metadata())["x-request-id"]
    with pytest.raises(grpc.RpcError) as failed:
        stub.ModelConfig({"name": "absent"}, metadata=[("x-request-id", "mine"), ("trace-bin", b"\xff")])
    assert dict(failed.value.trailing_metadata())["x-request-id"] == "mine"
    (line,) = (line for line in server.logged("request") if line["request_id"] == "mine")
    assert (line["method"], line["status"], line["error"]) == ("ModelConfig", "NOT_FOUND", failed.value.details())
    assert 'grpc_requests_total{method="ModelConfig",status="NOT_FOUND"} 1' in server.client.get("/metrics").text
