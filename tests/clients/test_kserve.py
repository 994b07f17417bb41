import asyncio

import httpx
import numpy as np
import pytest
from kserve import InferenceRESTClient, InferInput, InferRequest, RESTConfig
from kserve.protocol.infer_type import RequestedOutput
from kserve.utils.numpy_codec import from_np_dtype


def call(server, method, *arguments, **options):
    async def once():
        client = InferenceRESTClient(RESTConfig(protocol="v2"))
        try:
            return await getattr(client, method)(server.url, *arguments, **options)
        finally:
            await client.close()

    return asyncio.run(once())


def infer(server, name, array, binary):
    tensor = InferInput("x", list(array.shape), from_np_dtype(array.dtype))
    tensor.set_data_from_numpy(array, binary_data=binary)
    outputs = [RequestedOutput("y", {"binary_data": binary})]
    request = InferRequest(name, [tensor], request_id="7", request_outputs=outputs)
    return call(server, "infer", request, model_name=name)


def test_health(server):
    assert (call(server, "is_server_live"), call(server, "is_server_ready")) == (True, True)
    assert (call(server, "is_model_ready", "shift"), call(server, "is_model_ready", "no")) == (True, False)


@pytest.mark.parametrize("binary", [True, False], ids=["binary", "json"])
@pytest.mark.parametrize(
    ("element_type", "array"),
    [
        ("u64", np.array([[2**64 - 1], [0]], np.uint64)),
        ("f32", np.array([0.1, np.nan], np.float32)),
        ("f32", np.zeros((0, 2), np.float32)),
        ("boolean", np.array([True, False])),
    ],
)
def test_tensors_come_back_intact(server, echo, element_type, array, binary):
    reply = infer(server, echo(element_type), array, binary)
    assert (reply.id, reply.parameters["device"]) == ("7", "REF")
    np.testing.assert_array_equal(reply.outputs[0].as_numpy(), array, strict=True)


def test_an_error_shows_its_cause(server, echo):
    with pytest.raises(httpx.HTTPStatusError, match="the model takes UINT64"):
        infer(server, echo("u64"), np.zeros(1, np.int8), binary=False)
