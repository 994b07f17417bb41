import json

import pytest
from serving import adder, echo, local_server, ok, refusal, tensor, upload

from twinfer.runtime.dtypes import DType
from twinfer.service.schemas.diff import DiffReply


def diff(client, name="m", **request):
    return client.post(f"/v2/models/{name}/diff", json={"devices": ["REF"], **request})


@pytest.mark.parametrize("name", ["shift", "convnet", "running-sum"])
def test_the_examples_match_on_generated_inputs(models, name):
    with local_server(models, examples=True) as client:
        reply = DiffReply.model_validate(ok(diff(client, name, devices=["cpu"])))
    assert (reply.verdict, [result.device for result in reply.results]) == ("match", ["cpu", "REF"])
    assert reply.generated
    assert all(result.outputs and not result.fallback_layers for result in reply.results)


def test_expected_outputs_are_the_baseline_and_integers_compare_exactly(client):
    upload(client, "m", adder())
    reply = ok(diff(client, inputs=[tensor([2**60, 1])], expected=[tensor([2**60, 2], name="y0")]))
    assert (reply["verdict"], reply["baseline"]) == ("mismatch", "expected")
    (comparison,) = reply["results"][0]["comparisons"]
    assert comparison["worst"] == [{"index": [0], "expected": 2**60, "actual": 2**60 + 1}]


def test_a_tolerance_replaces_the_default(client):
    upload(client, "m", echo(DType.f32))
    request = {"inputs": [tensor([1, "NaN"], "FP32")], "expected": [tensor([1.25, "NaN"], "FP32", name="y0")]}
    assert ok(diff(client, **request))["verdict"] == "mismatch"
    assert ok(diff(client, **request, tolerance={"atol": 0.5}))["verdict"] == "match"


def test_expected_of_another_type_is_shown_as_it_came(client):
    upload(client, "m", adder())
    reply = ok(diff(client, inputs=[tensor([1])], expected=[tensor([2], "FP32", name="y0")]))
    assert reply["verdict"] == "mismatch"
    assert [result["outputs"][0]["datatype"] for result in reply["results"]] == ["INT64", "FP32"]


def test_a_missing_device_hides_no_other(client):
    upload(client, "m", adder())
    reply = ok(diff(client, devices=["REF.5", "REF"], generate={"shapes": {"x": [3]}}, return_outputs=False))
    assert (reply["verdict"], reply["generated"]) == ("error", {"x": [3]})
    assert [(result["status"], result["outputs"]) for result in reply["results"]] == [("failed", []), ("ok", [])]


def test_a_bad_request_is_a_400(client):
    upload(client, "m", adder())
    assert "unknown device" in refusal(diff(client, devices=["TPU"]))
    assert "tolerance.rtol" in refusal(diff(client, tolerance={"rtol": -1}))
    assert "no input 'z'" in refusal(diff(client, generate={"shapes": {"z": [1]}}))


@pytest.mark.parametrize(
    "options",
    [
        {"CACHE_DIR": "cache"},
        {"WEIGHTS_PATH": "model.bin"},
        {"CONFIG_FILE": "kernels.xml"},
        {"KV_CACHE_PRECISION": "../f32"},
        {"INFERENCE_NUM_THREADS": 100_000},
    ],
)
def test_a_server_takes_only_options_that_tune(client, options):
    upload(client, "m", adder())
    request = {"devices": ["OV:CPU"], "options": {"OV:CPU": options}}
    replies = [
        diff(client, **request),
        client.post("/v2/models/m/triage", json=request),
        client.post("/v2/models/m/diffs", files={"request": (None, json.dumps(request))}),
    ]
    assert all("not allowed" in refusal(reply) for reply in replies)


def test_options_reach_the_plugin_and_the_reply_says_what_it_computed_in(client):
    upload(client, "m", echo(DType.f32, (4,)))
    options = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": 1}
    result = ok(diff(client, devices=["OV:CPU@bf16"], options={"ov:cpu": options}))["results"][0]
    assert (result["precision"], result["options"]["INFERENCE_NUM_THREADS"]) == ("f32", "1")
    assert "takes no options" in refusal(diff(client, options={"REF": options}))
    assert "not among the devices" in refusal(diff(client, options={"OV:CPU": options}))
