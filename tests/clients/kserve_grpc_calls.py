"""Checks kserve's gRPC client. usage: kserve_grpc_calls.py ADDRESS U64 I8 F32 BOOLEAN STRING, the names of echoes."""

import asyncio
import sys

import grpc
import numpy as np
import pytest
from kserve import InferenceGRPCClient, InferInput, InferRequest
from kserve.protocol.grpc import grpc_predict_v2_pb2 as messages
from kserve.protocol.grpc.grpc_predict_v2_pb2_grpc import GRPCInferenceServiceStub
from kserve.utils.numpy_codec import from_np_dtype

ARRAYS = [
    np.array([[2**64 - 1], [0]], np.uint64),
    np.array([-128, 127], np.int8),
    np.array([0.1, np.nan, -np.inf], np.float32),
    np.array([True, False]),
    np.array([b"", "größe".encode()], object),
]


def request_for(name, array, is_raw):
    tensor = InferInput("x", list(array.shape), from_np_dtype(array.dtype))
    tensor.set_data_from_numpy(array, binary_data=is_raw)
    return InferRequest(name, [tensor], request_id="7")


async def main(address, *names):
    async with InferenceGRPCClient(address) as client:
        assert (await client.is_server_live(), await client.is_server_ready()) == (True, True)
        assert (await client.is_model_ready("shift"), await client.is_model_ready("no")) == (True, False)
        for name, array in zip(names, ARRAYS, strict=True):
            for is_raw in (True, False):
                reply = await client.infer(request_for(name, array, is_raw))
                assert reply.id == "7"
                np.testing.assert_array_equal(reply.outputs[0].as_numpy(), array, strict=True)
        with pytest.raises(grpc.RpcError, match="the model takes UINT64"):
            await client.infer(request_for(names[0], ARRAYS[1], is_raw=False))
    async with grpc.aio.insecure_channel(address) as channel:
        stub = GRPCInferenceServiceStub(channel)
        assert (await stub.RepositoryModelUnload(messages.RepositoryModelUnloadRequest(model_name=names[0]))).isUnloaded
        assert (await stub.RepositoryModelLoad(messages.RepositoryModelLoadRequest(model_name=names[0]))).isLoaded


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
