"""A diff and a triage on a prompt."""

import json
from dataclasses import replace

import numpy as np
import pytest
from building import layer, model
from serving import local_server, ok, refusal
from stateful import ANY, dense, read, with_state
from text_models import TABLE, VOCABULARY, decoder, export, greedy

import twinfer
from twinfer.runtime.boundary import constant, parameter
from twinfer.runtime.diff import prompt
from twinfer.runtime.dtypes import DType
from twinfer.runtime.graph import Port
from twinfer.runtime.workers import LocalTransport, pools
from twinfer.service.cli import main

PROMPT_TOKENS = len("_u:hi;a:")


def transformer():
    """Two blocks of attention over caches of their own, with layers append0 and append1. It writes letters."""
    ids, mask, places = (parameter(n, DType.i64, (ANY, ANY)) for n in ("input_ids", "attention_mask", "position_ids"))
    beams, rng = parameter("beam_idx", DType.i32, (ANY,)), np.random.default_rng(0)
    words, waves = (constant(f"table{n}", rng.standard_normal((n, 16)), DType.f32) for n in (VOCABULARY, 64))
    x, caches = layer("Add", layer("Gather", words, ids, 0), layer("Gather", waves, places, 0)), {}
    empty = layer("Concat", layer("Gather", layer("ShapeOf", ids), [0], 0), [0, 16], axis=0)
    for n in range(2):
        past = read(f"cache{n}", (ANY, ANY, 16), layer("Broadcast", constant("zero", 0, DType.f32), empty))
        cache = layer("Concat", layer("Gather", past, beams, 0), dense(x, f"key{n}"), axis=1, name=f"append{n}")
        weights = layer("Softmax", layer("MatMul", x, cache, transpose_b=True), axis=-1)
        x, caches[f"cache{n}"] = layer("Add", x, layer("MatMul", weights, cache)), cache
    head = rng.standard_normal((16, VOCABULARY)) * np.isin(np.arange(VOCABULARY), range(ord("a"), ord("z") + 1))
    logits = layer("MatMul", x, constant("head.weight", head, DType.f32), name="head")
    return with_state(replace(model([ids, mask, places, beams]), outputs=(Port("logits", logits),)), **caches)


@pytest.fixture
def xml(tmp_path):
    return export(tmp_path / "models" / "lm", transformer()) / "openvino_model.xml"


@pytest.fixture
def command(monkeypatch, capsys, xml):
    def run(name, *flags):
        monkeypatch.setattr(pools, "ProcessTransport", lambda grace: LocalTransport())
        with pytest.raises(SystemExit) as ending:
            main([name, str(xml.parent), "-d", "FICKLE", "--prompt", "hi", "--max-tokens", "8", *flags])
        return ending.value.code, capsys.readouterr().out

    return run


def say(xml, device, count=8):
    messages = [{"role": "user", "content": "hi"}]
    return "".join(twinfer.load(xml, device).generate(messages, max_tokens=count, temperature=0))


def test_a_fault_in_a_cache_is_traced_from_a_prompt_to_its_token_and_its_layer(quirk, xml, command, tmp_path):
    quirk("append1", factor=-3, longer_than=(1, PROMPT_TOKENS + 2))
    right, wrong = say(xml, "REF"), say(xml, "FICKLE")
    assert right[:3] == wrong[:3] and right[3] != wrong[3]

    code, printed = command("diff", "--json")
    device, baseline = json.loads(printed)["results"]
    assert (code, device["answer"]["text"], baseline["answer"]["text"]) == (1, wrong, right)
    assert (device["answer"]["first_wrong_token"], device["variable"]) == (3, {"id": "cache1", "step": 3})
    assert [token["expected"] for token in device["answer"]["tokens"]] == list(right)
    assert [token["outcome"] for token in device["answer"]["tokens"][:4]] == ["same"] * 3 + ["wrong"]
    assert [step["match"] for step in device["agreement"]] == [True] * 3 + [False] * 5

    sentence = f"first wrong token is number 3: {wrong[3]!r} in place of {right[3]!r}"
    printed = command("diff")[1]
    assert f"FICKLE says: {wrong!r}" in printed and sentence in printed
    code, printed = command("triage", "-o", str(tmp_path / "repro"))
    assert (code, sentence in printed, "op: append1 (Concat-1)" in printed) == (1, True, True)


def test_logits_may_be_wrong_before_a_token_is(quirk, xml, command, tmp_path):
    quirk("append0", factor=1.08)
    (result, _) = twinfer.diff(xml, devices=["FICKLE"], prompt="hi", max_tokens=8).results
    position = result.answer.first_wrong_token
    assert result.first_mismatch_step == 0 < position
    assert {(token.outcome, token.match) for token in result.answer.tokens[:position]} == {("same", False)}
    found = json.loads(command("triage", "--json", "-o", str(tmp_path / "repro"))[1])
    assert (found["layers"], found["wrong_token"]["position"]) == (["append0"], position)


def test_only_the_last_positions_of_a_long_prompt_are_compared(quirk, xml, command, monkeypatch, tmp_path):
    monkeypatch.setattr(prompt, "MOST_LOGITS", 3 * VOCABULARY)
    quirk("append1", factor=-3)
    diffed = json.loads(command("diff", "--json")[1])["results"][0]
    found = json.loads(command("triage", "--json", "-o", str(tmp_path / "repro"))[1])
    assert diffed["comparisons"][0]["total"] == 3 * VOCABULARY
    assert found["wrong_token"] == diffed["answer"]["tokens"][diffed["answer"]["first_wrong_token"]]
    assert found["layers"] == ["append1"]


def test_a_near_tie_changes_the_text_and_is_no_fault(tmp_path):
    table = TABLE.copy()
    table[:, ord("a")], table[:, ord("b")] = 8, 8.001
    xml = export(tmp_path, decoder(table)) / "openvino_model.xml"
    report = twinfer.diff(xml, devices=["REF@bf16"], prompt="hi", max_tokens=3)
    device, baseline = (result.answer for result in report.results)
    assert (report.verdict, device.text, baseline.text, device.first_wrong_token) == ("match", "aaa", "bbb", None)
    assert [(token.outcome, round(token.margin, 4)) for token in device.tokens] == [("near_tie", 0.001)] * 3


def test_a_nan_makes_a_wrong_token_without_figures(quirk, xml):
    quirk("head", factor=float("nan"), from_step=1)
    report = twinfer.diff(xml, devices=["FICKLE"], prompt="hi", max_tokens=2)
    token = report.summary()["results"][0]["answer"]["tokens"][1]
    assert (token["outcome"], token["relative_error"], token["kl_divergence"]) == ("wrong", None, None)


def test_the_reference_gives_its_own_text_under_another_baseline(quirk, xml):
    quirk("append1", factor=-3)
    report = twinfer.diff(xml, devices=["REF"], baseline="FICKLE", prompt="hi", max_tokens=4)
    assert [result.answer.text for result in report.results] == [say(xml, "REF", 4), say(xml, "FICKLE", 4)]
    assert any("wrong side" in warning for warning in report.warnings)


def test_openvino_answers_as_the_reference_does(xml):
    pytest.importorskip("openvino")
    report = twinfer.diff(xml, devices=["OV:CPU"], prompt="hi", max_tokens=4)
    assert (report.verdict, report.results[0].answer.text) == ("match", say(xml, "REF", 4))


def test_the_reply_over_http_has_the_answers(tmp_path):
    graph = decoder()
    export(tmp_path / "lm", replace(graph, outputs=(*graph.outputs, Port("echo", layer("Abs", graph.inputs[0].value)))))
    request = {"prompt": "hi", "max_tokens": 4, "devices": ["REF@f16"], "return_outputs": False}
    with local_server(tmp_path) as client:
        reply = ok(client.post("/v2/models/lm/diff", json=request))
        assert "`outputs`" in refusal(client.post("/v2/models/lm/diff", json=request | {"outputs": [{"name": "echo"}]}))
    assert reply["prompt"] == {"text": "hi", "tokens": PROMPT_TOKENS, "max_tokens": 4}
    assert [result["answer"]["pieces"] for result in reply["results"]] == [list(greedy("u:hi;a:", 4))] * 2


def test_a_baseline_that_fails_is_the_only_thing_blamed(command, quirk, xml):
    quirk("head", fails=True)
    status, printed = command("diff", "--baseline", "FICKLE", "-d", "REF")
    assert status == 3
    assert "not compared" in next(line for line in printed.splitlines() if line.split()[:1] == ["REF"])
    assert not twinfer.diff(xml, devices=["REF"], baseline="FICKLE", prompt="hi").warnings
