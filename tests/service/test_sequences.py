"""A sequence has one owner, and its state is bounded."""

import shutil
from dataclasses import replace

import pytest
from building import layer, model
from serving import data_of, infer, local_server, ok, place, refusal, tensor, upload

from twinfer.runtime.boundary import constant, parameter
from twinfer.runtime.dtypes import DType
from twinfer.runtime.errors import LimitError
from twinfer.runtime.workers.host import Host
from twinfer.service.examples import running_sum


@pytest.fixture
def hosts(monkeypatch):
    made = []
    monkeypatch.setattr("twinfer.runtime.workers.transport.Host", lambda: made.append(Host(1)) or made[-1])
    return made


@pytest.fixture
def client(models, hosts):
    place(running_sum(), models / "sum/1")
    with local_server(models) as client:
        yield client


def add(client, x, model="sum", identity="s", **parameters):
    return infer(client, model, tensor([x]), sequence_id=identity, **parameters)


def test_a_sequence_stays_on_its_device_and_a_new_start_clears_the_old_state(client):
    ok(add(client, 1000, sequence_start=True))
    ok(add(client, 5, sequence_start=True, device="REF@f16"))
    reply = add(client, 1)
    assert (data_of(reply), ok(reply)["parameters"]["device"]) == ([6], "REF@f16")
    assert "started on REF@f16, not on REF" in refusal(add(client, 1, device="REF"))
    assert data_of(add(client, 1, device="ref@f16", sequence_end=True)) == [7]
    assert "not open" in refusal(add(client, 1, device="REF"))


def test_a_sequence_whose_version_goes_never_falls_back_to_older_state(client, models):
    ok(add(client, 1000, sequence_start=True))
    place(running_sum(), models / "sum/2")
    ok(client.post("/v1/config/reload"), 201)
    assert ok(add(client, 1))["model_version"] == "1"
    assert ok(add(client, 1, sequence_start=True))["model_version"] == "2"
    assert "started on version 2, not on 1" in refusal(add(client, 1, "sum/versions/1"))
    shutil.rmtree(models / "sum/2")
    ok(client.post("/v1/config/reload"), 201)
    assert "not open" in refusal(add(client, 1))


def test_a_refused_step_leaves_the_state_and_says_so(client):
    ok(add(client, 1, sequence_start=True))
    assert refusal(add(client, 1.5)).endswith("sequence 's' is as it was before this call")
    assert data_of(add(client, 1)) == [2]


def test_a_step_whose_reply_cannot_be_written_ends_its_sequence(client, monkeypatch):
    ok(add(client, 1, sequence_start=True))
    monkeypatch.setattr("twinfer.service.wire.classification._MAX_LINES", 0)
    outputs = [{"name": ok(client.get("/v2/models/sum"))["outputs"][0]["name"], "parameters": {"classification": 1}}]
    assert refusal(add(client, 1, outputs=outputs)).endswith("sequence 's' has ended")
    assert "not open" in refusal(add(client, 1))


def test_state_counts_against_the_budget_until_it_ends(client, monkeypatch):
    monkeypatch.setattr("twinfer.runtime.workers.host._LEAST_STATE_BYTES", 100)
    replies = [add(client, 1, identity=n, sequence_start=True) for n in range(1, 15)]
    assert replies[0].is_success
    assert "--memory-budget" in refusal(replies[-1])
    ok(add(client, 1, identity=1, sequence_end=True))
    ok(add(client, 1, identity=99, sequence_start=True))


def test_idle_sequences_expire(client, hosts, monkeypatch):
    ok(add(client, 1, sequence_start=True))
    hosts[0].tidy()
    assert data_of(add(client, 1)) == [2]
    monkeypatch.setattr("twinfer.runtime.workers.sequences.IDLE_SECONDS", 0)
    hosts[0].tidy()
    assert "not open" in refusal(add(client, 1))


@pytest.mark.parametrize("device", ["REF", "OV:CPU"])
def test_a_step_that_fails_after_it_ran_never_counts(client, monkeypatch, device):
    def refuse(outputs):
        raise LimitError("too large")

    def add_float(x, **parameters):
        return infer(client, "floats", tensor([x], "FP32"), sequence_id="s", **parameters)

    x, variable = parameter("x", DType.f32, (1,)), {"variable_type": DType.f32, "variable_shape": (1,)}
    total = layer("Add", layer("ReadValue", constant("zero", [0], DType.f32), variable_id="v", **variable), x)
    upload(client, "floats", replace(model([x], total), sinks=(layer("Assign", total, variable_id="v").node,)))
    ok(add_float(1, sequence_start=True, device=device))
    with monkeypatch.context() as patch:
        patch.setattr("twinfer.runtime.workers.host._require_sendable", refuse)
        said = refusal(add_float(1000))
    if device == "REF":
        assert said == "too large; sequence 's' is as it was before this call"
        assert data_of(add_float(1)) == [2]
    else:
        assert said == "too large; sequence 's' has ended"
        assert "not open" in refusal(add_float(1))


def test_state_that_openvino_keeps_counts_against_the_budget(client, monkeypatch):
    def step(identity, **parameters):
        return infer(client, "floats", tensor([1] * 10, "FP32"), sequence_id=identity, device="OV:CPU", **parameters)

    monkeypatch.setattr("twinfer.runtime.workers.host._LEAST_STATE_BYTES", 100)
    x, variable = parameter("x", DType.f32, (10,)), {"variable_type": DType.f32, "variable_shape": (10,)}
    total = layer("Add", layer("ReadValue", constant("zero", [0] * 10, DType.f32), variable_id="v", **variable), x)
    upload(client, "floats", replace(model([x], total), sinks=(layer("Assign", total, variable_id="v").node,)))
    ok(step(1, sequence_start=True))
    ok(step(2, sequence_start=True))
    assert "would hold 120 bytes" in refusal(step(3, sequence_start=True))
    assert data_of(step(1, sequence_end=True)) == [2] * 10
    ok(step(3, sequence_start=True))
