"""Steps, repeats and sweeps over HTTP."""

import json

from planting import network
from serving import finished, ok, refusal, tensor, upload
from stateful import ANY, decoder

from twinfer.service.schemas.diff import DiffReply
from twinfer.service.schemas.results import DiffSummary


def tokens(*ids):
    return {"inputs": [tensor(list(ids), shape=[1, len(ids)], name="input_ids")]}


def diff(client, **request):
    return client.post("/v2/models/m/diff", json={"devices": ["FICKLE"], **request})


def store(client, **request):
    parts = [("request", (None, json.dumps({"devices": ["FICKLE"], **request})))]
    return finished(client, client.post("/v2/models/m/diffs", files=parts))


def triage(client, diffed):
    job = finished(client, client.post(f"{diffed}/triage", json={"device": "FICKLE"}))
    assert ok(client.get(f"{job}/graph"))["drawings"][0]["boxes"]
    return ok(client.get(job))["result"]


def test_listed_steps_share_one_state(client, quirk):
    upload(client, "m", decoder())
    quirk("append", longer_than=(1, 4))
    reply = DiffReply.model_validate(ok(diff(client, steps=[tokens(1, 2, 3), tokens(4), tokens(5, 6), {}])))
    result = reply.results[0]
    assert (reply.steps, result.first_mismatch_step, result.variable.id) == (4, 2, "cache")
    assert [each.outputs[0].shape for each in reply.results] == [[1, 2, 16]] * 2


def test_bad_steps_are_refused(client, quirk):
    upload(client, "m", decoder())
    assert "step 1" in refusal(diff(client, steps=[{}, {"inputs": [tensor([1], name="nothing")]}]))
    assert "step 1" in refusal(diff(client, steps=[{}, {"inputs": [tensor([1], name="input_ids")]}]))
    for request in ({"steps": 0}, {"steps": []}, {"steps": 10**6}, {"repeat": 0}):
        assert next(iter(request)) in refusal(diff(client, **request))
    assert "sweep" in refusal(diff(client, sweep=True, expected=[tensor([1], name="y0")]))


def test_a_stored_diff_shows_each_device_at_its_own_step_and_is_triaged_along_the_steps(client, quirk):
    upload(client, "m", decoder())
    quirk("append", longer_than=(1, 4), factor=1.005)
    steps = [tokens(1, 2, 3), tokens(4), tokens(5, 6)]
    diffed = store(client, devices=["FICKLE", "REF@bf16"], steps=steps, tolerance={"rtol": 1e-4, "atol": 1e-5})
    late, early, baseline = DiffSummary.model_validate(ok(client.get(f"{diffed}/diff"))).results
    assert (late.step, late.shapes, early.step, baseline.step) == (2, [[1, 2, 16]], 0, 0)
    values = ok(client.get(f"{diffed}/diff/values", params={"device": "FICKLE", "output": "y0"}))
    assert (values["devices"], values["total"]) == (["FICKLE"], 32)
    result = triage(client, diffed)
    assert (result["layers"], result["first_mismatch_step"]) == (["append"], 2)


def test_the_triage_of_a_stored_sweep_keeps_its_shape_and_repeats(client, quirk):
    upload(client, "m", network(2, (ANY, 16)))
    quirk("tanh0", longer_than=(0, 2), chance=0.3)
    diffed = store(client, sweep=True, repeat=40)
    assert ok(client.get(f"{diffed}/diff"))["swept"][-1] == {"shapes": {"x": [3, 16]}, "padding": None}
    result = triage(client, diffed)
    assert (result["layers"], result["flakiness"]["failed"]) == (["tanh0"], 8)
