"""OpenAI's API."""

import asyncio
import base64
import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from planting import planter
from scipy.special import expit, log_softmax
from server_process import until
from serving import adder, local_server, ok, place, refusal
from text_models import BEGIN, CONTEXT, VECTORS, decoder, encoder, export, greedy, logits_after, reciter, reranker
from transformer import transformer

from twinfer.runtime.errors import DeviceError
from twinfer.runtime.generation.decoding import PlainDecoder
from twinfer.runtime.workers import LocalTransport, SequenceStep, pools
from twinfer.runtime.workers.sequences import SequenceStates
from twinfer.service.cli import main

HELLO = [{"role": "user", "content": "hi"}]
UNCACHED = {"prompt_tokens_details": {"cached_tokens": 0}}
GREEDY = {"model": "lm", "temperature": 0, "max_tokens": 8}


class ForwardingTransport(LocalTransport):
    """It passes on a copy of each request that has calls, as the transport to another machine does."""

    def submit(self, request):
        return super().submit(request.shift_clock(0))


@pytest.fixture
def models(tmp_path):
    for name, graph in {
        "lm": decoder(),
        "poet": reciter("a🌊\u2028bcd"),
        "embed": encoder(),
        "rank": reranker(),
    }.items():
        export(tmp_path / "models" / name, graph)
    return tmp_path / "models"


def complete(client, prompt="", **more):
    return client.post("/v1/completions", json={**GREEDY, "prompt": prompt, **more})


def chat(client, **more):
    return client.post("/v1/chat/completions", json={**GREEDY, "messages": HELLO, **more})


def text_of(reply):
    return ok(reply)["choices"][0]["text"]


def events(reply):
    assert (reply.status_code, reply.headers["content-type"]) == (200, "text/event-stream")
    lines = [line.removeprefix("data: ") for line in reply.text.splitlines() if line]
    return [line if line == "[DONE]" else json.loads(line) for line in lines]


def error_of(reply, status=400):
    error = ok(reply, status)["error"]
    assert set(error) == {"message", "type", "param", "code"}
    return error


def states_of(client):
    return client.core.serving.by_device["REF"]._transport._host._sequences


def before_each_step(monkeypatch, action):
    decode = PlainDecoder.decode

    def watched(decoder, context, rows, *rest):
        action(*rows)
        return decode(decoder, context, rows, *rest)

    monkeypatch.setattr(PlainDecoder, "decode", watched)


def test_a_chat_is_the_same_whole_streamed_and_under_v3(client):
    answer = greedy("u:hi;a:", 8)
    reply = ok(chat(client))
    assert reply["choices"][0]["message"] == {"role": "assistant", "content": answer}
    assert reply["choices"][0]["finish_reason"] == "length"
    assert reply["usage"] == {"prompt_tokens": 8, "completion_tokens": 8, "total_tokens": 16, **UNCACHED}
    assert reply["twinfer"] == {"device": "REF", "fallback_layers": 0, "engine": "stateful_calls", "warnings": []}
    *chunks, usage, done = events(chat(client, stream=True, stream_options={"include_usage": True}))
    assert chunks[0]["choices"][0]["delta"]["role"] == "assistant"
    assert "".join(chunk["choices"][0]["delta"]["content"] for chunk in chunks) == answer
    assert (usage["usage"], usage["choices"], done) == (reply["usage"], [], "[DONE]")
    parts = [{"role": "user", "content": [{"type": "text", "text": "hi"}]}]
    request = {"model": "lm", "messages": parts, "top_k": 1, "max_completion_tokens": 8, "tools": None, "store": False}
    assert ok(client.post("/v3/chat/completions", json=request))["choices"] == reply["choices"]
    metrics = client.get("/metrics").text
    assert 'twinfer_tokens_total{kind="generated",name="lm",version="1"} 24.0' in metrics
    assert 'twinfer_time_to_first_token_seconds_count{name="lm",version="1"} 3.0' in metrics
    assert 'twinfer_tokens_per_second_count{name="lm",version="1"} 3.0' in metrics


@pytest.mark.parametrize(
    ("stop", "pieces"),
    [(None, ["a", "🌊", "\u2028", "b", "c", "d", ""]), (["bd", "\u2028bc"], ["a", "🌊", ""])],
)
def test_a_stream_splits_no_character_and_leaks_no_stop_string(client, stop, pieces):
    *chunks, _ = events(complete(client, model="poet", max_tokens=30, stop=stop, stream=True))
    assert [chunk["choices"][0]["text"] for chunk in chunks] == pieces
    assert [chunk["choices"][0]["finish_reason"] for chunk in chunks] == [None] * (len(pieces) - 1) + ["stop"]


def test_each_prompt_gets_its_choices_and_a_seed_repeats_them(client):
    assert text_of(complete(client, [BEGIN, ord("x")])) == greedy("x", 8)
    first, again = (ok(complete(client, ["x", "yz"], n=2, temperature=1, seed=5)) for _ in range(2))
    assert first["choices"] == again["choices"]
    assert len({choice["text"] for choice in first["choices"]}) == 4
    assert first["usage"] == {"prompt_tokens": 5, "completion_tokens": 32, "total_tokens": 37, **UNCACHED}
    assert text_of(complete(client, logit_bias={ord("!"): 100})) == "!" * 8


def test_logprobs_are_the_models_own(client):
    expected = log_softmax(logits_after([BEGIN, *b"u:hi;a:"]))
    best = np.argsort(-expected)[:2].tolist()
    first = ok(chat(client, logprobs=True, top_logprobs=2))["choices"][0]["logprobs"]["content"][0]
    assert [entry["bytes"][0] for entry in (first, *first["top_logprobs"])] == [best[0], *best]
    assert [entry["logprob"] for entry in first["top_logprobs"]] == pytest.approx(expected[best], abs=1e-5)
    table = ok(complete(client, model="poet", max_tokens=2, logprobs=0))["choices"][0]["logprobs"]
    assert (table["tokens"], table["text_offset"]) == (["a", "\\xf0"], [0, 1])


@pytest.mark.parametrize("stream", [False, True])
def test_what_is_not_honoured_is_refused_by_name(client, stream):
    refused = {
        "tools": [{"type": "function"}],
        "response_format": {"type": "json_object"},
        "temprature": 1,
        "temperature": 3,
        "top_p": "most",
        "top_logprobs": 2,
        "logit_bias": {9999: 1},
        "stop": [""],
        "max_tokens": 0,
        "max_completion_tokens": CONTEXT,
        "messages": [{"role": "user", "content": [{"type": "image_url"}]}],
    }
    for name, value in refused.items():
        error = error_of(chat(client, stream=stream, **{name: value}))
        assert error["param"] == name and name in error["message"]
    for prompt in ("x" * (CONTEXT - 1), "x" * 100_000):
        error = error_of(complete(client, prompt, stream=stream))
        assert (error["param"], error["code"]) == ("prompt", "context_length_exceeded")
    assert error_of(complete(client, [-1], stream=stream))["param"] == "prompt"
    assert error_of(chat(client, stream=stream, model="embed"))["param"] == "model"
    assert error_of(chat(client, stream=stream, model="none"), 404)["code"] == "model_not_found"
    assert "NPU" in error_of(chat(client, stream=stream, device="NPU"))["message"]


def test_an_answer_ends_with_the_context(client):
    assert ok(complete(client, "x" * (CONTEXT - 3), max_tokens=None))["usage"]["total_tokens"] == CONTEXT


def test_only_text_models_are_listed_and_a_late_tokenizer_is_noticed(models):
    place(adder(), models / "adder")
    (models / "lm" / "tokenizer.json").unlink()
    with local_server(models, api_key="k") as client:
        assert error_of(client.get("/v3/models"), 401)["code"] == "invalid_api_key"
        client.headers["Authorization"] = "Bearer k"
        listed = {model["id"]: model["task"] for model in ok(client.get("/v1/models"))["data"]}
        assert listed == {"embed": "embeddings", "poet": "generation", "rank": "rerank"}
        assert "input_ids" in error_of(complete(client, model="adder"))["message"]
        assert "tokenizer.json" in error_of(complete(client))["message"]
        shutil.copy(models / "poet" / "tokenizer.json", models / "lm")
        assert text_of(complete(client)) == greedy("", 8)
        assert ok(client.get("/v1/models/lm"))["id"] == "lm"


def test_an_uploaded_export_says_that_it_takes_no_text(client, models, tmp_path):
    archive = Path(shutil.make_archive(tmp_path / "export", "zip", models / "lm"))
    reply = ok(client.post("/v2/models/zipped/versions", files={"zip": archive.read_bytes()}), 201)
    assert "tokenizer.json is not kept" in json.dumps(reply)


def test_answers_that_outgrow_the_budget_together_wait_for_each_other(models, monkeypatch):
    starts = []
    before_each_step(monkeypatch, lambda step: step.position or starts.append(len(step.tokens)))
    with local_server(models, ForwardingTransport) as client, ThreadPoolExecutor(4) as pool:
        ok(complete(client))
        states_of(client).most_bytes = 8 * 70
        answers = pool.map(lambda prompt: text_of(complete(client, prompt, max_tokens=60)), "abcd")
        assert list(answers) == [greedy(prompt, 60) for prompt in "abcd"]
        assert max(starts) > 2, "no answer was computed again"
        assert "--memory-budget" in error_of(complete(client, "x" * 80))["message"]
        until(lambda: not states_of(client)._bytes)


def test_an_answer_outlives_its_state_and_the_retirement_of_its_model(client, monkeypatch):
    interrupted = []

    def interrupt(step):
        if step.position == 3 and not interrupted:
            interrupted.append(client.post("/v2/repository/models/lm/unload").status_code)
            (loaded,) = client.core.serving.by_device["REF"]._transport._host._loaded.values()
            loaded.engine.end(*loaded.engine._answers)

    before_each_step(monkeypatch, interrupt)
    assert text_of(complete(client)) == greedy("", 8)
    assert interrupted == [200]


def test_a_first_step_is_compiled_aside_while_another_model_is_in_use(client, monkeypatch):
    positions = []
    before_each_step(monkeypatch, lambda step: positions.append(step.position))
    monkeypatch.setattr(client.core.scheduler, "_would_disturb", lambda device, queue: True)
    assert text_of(complete(client, max_tokens=2)) == greedy("", 2)
    assert positions.count(0) == 2


def test_a_step_does_not_bring_back_a_sequence_that_was_ended_meanwhile():
    states, step = SequenceStates(), SequenceStep(1, start=True)
    states.acquire("m", step, 0)
    states.end("m", step)
    states.commit_step("m", step, {"v": np.zeros(1)})
    assert not states.has_any("m")


def test_a_failure_in_a_stream_is_its_last_event(client, monkeypatch):
    def fail(step):
        if step.position == 2:
            raise DeviceError("the card fell out")

    before_each_step(monkeypatch, fail)
    *chunks, last = events(complete(client, stream=True))
    assert (len(chunks), last["error"]["message"], last["error"]["type"]) == (2, "the card fell out", "server_error")


def test_a_client_that_leaves_frees_its_place(models):
    body = json.dumps({**GREEDY, "prompt": "", "stream": True, "max_tokens": 300}).encode()

    async def read_one_event(client):
        inbox = asyncio.Queue()
        inbox.put_nowait({"type": "http.request", "body": body})

        async def send(message):
            if message.get("body"):
                refused.append(await asyncio.to_thread(complete, client))
                inbox.put_nowait({"type": "http.disconnect"})
                await asyncio.Event().wait()

        scope = {"type": "http", "method": "POST", "path": "/v1/completions", "query_string": b""}
        await client.app({**scope, "headers": [(b"host", b"localhost")]}, inbox.get, send)

    refused = []
    with local_server(models, max_queue=1) as client:
        client.portal.call(read_one_event, client)
        assert error_of(refused[0], 429)["type"] == "rate_limit_error"
        until(lambda: not states_of(client)._bytes)
        assert text_of(complete(client)) == greedy("", 8)


def test_an_answer_keeps_to_the_servers_timeout(models):
    with local_server(models, timeout=1e-6) as client:
        assert "deadline" in error_of(complete(client, stream=True), 504)["message"]


@pytest.mark.parametrize(
    ("shape", "source", "kept"),
    [(None, "", slice(None)), ((3, 20), "", slice(None)), (None, "file", slice(1)), (None, "option", slice(-1, None))],
)
def test_embeddings_are_pooled_without_their_padding(models, shape, source, kept):
    if shape:
        export(models / "embed", encoder(shape))
    if source:
        (models / "embed" / "1_Pooling").mkdir()
        flags = {"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False}
        (models / "embed" / "1_Pooling" / "config.json").write_text(json.dumps(flags))
    if source == "option":
        entry = {"config": {"name": "embed", "base_path": "embed", "pooling": "last"}}
        (models / "config.json").write_text(json.dumps({"model_config_list": [entry]}))
    texts = ["cat", "a longer text", "猫", "x"]
    expected = np.array([VECTORS[[BEGIN, *text.encode()]][kept].mean(0) for text in texts])
    expected /= np.linalg.norm(expected, axis=1, keepdims=True)
    with local_server(models) as client:
        reply = ok(client.post("/v1/embeddings", json={"model": "embed", "input": texts}))
        np.testing.assert_allclose([item["embedding"] for item in reply["data"]], expected, atol=1e-6)
        assert reply["usage"]["prompt_tokens"] == 24
        request = {"model": "embed", "input": "cat", "encoding_format": "base64"}
        packed = base64.b64decode(ok(client.post("/v3/embeddings", json=request))["data"][0]["embedding"])
        np.testing.assert_allclose(np.frombuffer(packed, "<f4"), expected[0], atol=1e-6)
        for name, value in {"dimensions": 2, "input": "x" * CONTEXT}.items():
            assert error_of(client.post("/v1/embeddings", json={**request, name: value}))["param"] == name


def test_documents_are_ranked_best_first(client):
    request = {"model": "rank", "query": "q", "documents": ["a", {"text": "ccc"}, "bb"], "top_n": 2}
    assert ok(client.post("/v1/rerank", json={**request, "return_documents": True}))["results"] == [
        {"index": 1, "relevance_score": pytest.approx(expit(0.297)), "document": {"text": "ccc"}},
        {"index": 2, "relevance_score": pytest.approx(expit(0.196)), "document": {"text": "bb"}},
    ]


def test_a_diff_on_a_prompt_feeds_every_device_the_baselines_answer(client):
    request = {"prompt": "hi", "max_tokens": 4, "devices": ["REF@bf16"], "tolerance": {"rtol": 0.1, "atol": 0.1}}
    report = ok(client.post("/v2/models/lm/diff", json=request))
    assert (report["verdict"], report["steps"], report["generated"]) == ("match", 4, {})
    expected = logits_after([BEGIN, *b"u:hi;a:", *greedy("u:hi;a:", 3).encode()])
    for result in report["results"]:
        np.testing.assert_allclose(result["outputs"][0]["data"], expected, rtol=0.01)
    assert "`steps`" in refusal(client.post("/v2/models/lm/diff", json={**request, "steps": 2}))
    assert "not for generation" in refusal(client.post("/v2/models/embed/triage", json=request))


def test_the_command_traces_a_fault_from_a_prompt_to_its_layer(models, tmp_path, monkeypatch, capsys):
    planter(monkeypatch, tmp_path)(("head", "channel"))
    monkeypatch.setattr(pools, "ProcessTransport", lambda grace: LocalTransport())
    flags = ["-d", "PLANTED", "--prompt", "hi", "--max-tokens", "2", "--json", "-o", str(tmp_path / "repro")]
    with pytest.raises(SystemExit, match="1"):
        main(["triage", str(models / "lm"), *flags])
    assert json.loads(capsys.readouterr().out)["layers"] == ["head"]


def test_a_language_model_is_mended_on_a_prompt(models, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(pools, "ProcessTransport", lambda grace: LocalTransport())
    flags = ["-d", "REF@bf16", "--prompt", "hi", "--max-tokens", "2", "--atol", "1e-5", "--json"]
    with pytest.raises(SystemExit, match="0"):
        main(["mend", str(models / "lm"), "-o", str(tmp_path / "out.xml"), *flags])
    assert "head" in json.loads(capsys.readouterr().out)["keep_in_f32"]


def test_the_command_streams_from_a_worker_process(models, capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["generate", str(models / "lm"), "-p", "hi", "-d", "REF", "--temperature", "0", "--max-tokens", "8"])
    assert capsys.readouterr().out == greedy("u:hi;a:", 8) + "\n"


def test_a_decoding_step_can_be_profiled(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(pools, "ProcessTransport", lambda grace: LocalTransport())
    folder = str(export(tmp_path, transformer()))
    with pytest.raises(SystemExit, match="0"):
        main(["bench", folder, "--decode", "40", "--requests", "3", "--profile", "--json"])
    figures = json.loads(capsys.readouterr().out)
    assert figures["decoding"] == {"engine": "paged", "tokens": 40, "requests": 3}
    assert sum("attention1" in kernel["layers"] for kernel in figures["kernels"]) == 2
    with pytest.raises(SystemExit, match="2"):
        main(["bench", folder, "--decode", str(CONTEXT)])
    assert "do not fit" in capsys.readouterr().err


def test_a_second_turn_of_a_chat_reuses_the_first(models):
    export(models / "paged", transformer())
    with local_server(models) as client:
        first = ok(chat(client, model="paged", device="CPU", max_tokens=30))
        messages = [*HELLO, {"role": "assistant", "content": first["choices"][0]["message"]["content"]}, *HELLO]
        second, expected = (ok(chat(client, model="paged", device=x, messages=messages)) for x in ("CPU", "REF"))
    assert (second["choices"], second["twinfer"]["engine"]) == (expected["choices"], "paged")
    assert second["usage"]["prompt_tokens_details"] == {"cached_tokens": 32}
