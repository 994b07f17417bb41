"""The data plane without HTTP, and the guards on the quick path in front of it."""

import json
from dataclasses import dataclass

import numpy as np
import pytest
from building import layer, model
from fastapi import APIRouter, Depends
from serving import adder, data_of, local_server, ok, refusal, upload

from twinfer.runtime.boundary import parameter
from twinfer.runtime.dtypes import DType
from twinfer.runtime.errors import TwinferError
from twinfer.runtime.workers import SequenceStep
from twinfer.service.dataplane.inference import CallOptions
from twinfer.service.errors import ErrorCode, code_of
from twinfer.service.http.edge import STATUSES
from twinfer.service.http.shortcut import Shortcut


@dataclass
class Arrays:
    x: np.ndarray
    options: CallOptions

    async def read_options(self):
        return self.options

    async def read_inputs(self, model):
        return [(model.signature.inputs[0].name, self.x)]

    async def write_reply(self, model, run):
        return run.outputs[0].tolist()


def call(client, name, x, **options):
    return client.portal.call(client.core.dataplane.infer, name, None, Arrays(np.array(x), CallOptions(**options)))


def test_any_codec_gets_sequences_statistics_and_error_codes(models):
    with local_server(models, examples=True) as client:
        assert [call(client, "running-sum", [2], step=SequenceStep(1, start=not n)) for n in (0, 1)] == [[2], [4]]
        upload(client, "m", adder())
        for name, x, options, code in [
            ("absent", [1], {}, ErrorCode.NOT_FOUND),
            ("m", [1.5], {}, ErrorCode.INVALID_ARGUMENT),
            ("m", [1], {"timeout_microseconds": 1}, ErrorCode.CALLER_TIMEOUT),
        ]:
            with pytest.raises(TwinferError) as refusal:
                call(client, name, x, **options)
            assert code_of(refusal.value) is code
        assert call(client, "m", [1]) == [2]
        counts = ok(client.get("/v2/models/m/stats"))["model_stats"][0]["inference_stats"]
        assert (counts["success"]["count"], counts["fail"]["count"]) == (1, 2)


def test_a_call_that_repeats_only_part_of_the_last_one_is_checked_and_placed_anew(models):
    a, b = parameter("a", DType.i8, (3,)), parameter("b", DType.i64, (3,))
    graph = model([a, b], layer("Subtract", layer("Convert", a, destination_type=DType.i64), b))
    given = {"a": ("INT8", np.int8([10, 20, 30])), "b": ("INT64", np.int64([1, 2, 3]))}

    def post(names, shape=(3,), extra=b"", **data):
        inputs = [{"name": x, "datatype": given[x][0], "shape": shape} | data for x in names]
        head = json.dumps({"inputs": inputs}).encode()
        body = b"".join([head, *(given[x][1].tobytes() for x in names), extra])
        return client.post(
            "/v2/models/m/infer", content=body, headers={"inference-header-content-length": str(len(head))}
        )

    with local_server(models) as client:
        upload(client, "m", graph)
        for names in ("ab", "ab", "ba", "ba", "ab"):
            assert data_of(post(names)) == [9, 18, 27]
        assert "rank is 2" in refusal(post("ab", shape=(1, 3)))
        assert "given twice" in refusal(post("aa"))
        assert "missing input 'b'" in refusal(post("a"))
        assert "1 bytes at the end" in refusal(post("ab", extra=b"x"))
        assert "27 bytes at the end" in refusal(post("ab", data=[1, 2, 3]))


def test_every_error_code_has_a_status():
    assert STATUSES.keys() == set(ErrorCode)


@pytest.mark.parametrize("guarded", ["router", "application"])
def test_the_shortcut_refuses_to_skip_a_dependency(guarded):
    router, application = (
        APIRouter(dependencies=[Depends(lambda: None)] if part == guarded else []) for part in ("router", "application")
    )
    router.add_api_route("/infer", lambda: None, methods=["POST"])
    with pytest.raises(TypeError, match="would skip"):
        Shortcut(None, router, application, is_traced=False)
