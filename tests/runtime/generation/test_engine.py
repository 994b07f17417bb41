"""Continuous batching over a paged cache."""

import functools
import gc
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
from building import layer
from running import device
from server_process import until
from text_models import decoder as unrecognised
from transformer import transformer

from twinfer.runtime.analysis.signature import Signature
from twinfer.runtime.boundary import Constant, constant
from twinfer.runtime.deadline import Deadline
from twinfer.runtime.dtypes import DType
from twinfer.runtime.errors import DeadlineError, DeviceError, LimitError, NoRoomError
from twinfer.runtime.generation.decoding import DecoderSettings, Row
from twinfer.runtime.generation.engine import Engine
from twinfer.runtime.generation.messages import Poll, TokenRequest
from twinfer.runtime.generation.paged_decoding import PagedDecoder, open_decoder
from twinfer.runtime.generation.ports import TextPorts
from twinfer.runtime.generation.sampling import Sampling
from twinfer.runtime.graph import Port
from twinfer.runtime.workers.sequences import SequenceStates

WINDOW, PAGE_BYTES = 290, 2 * 2 * 16 * 32 * 4


def settings_of(graph):
    return DecoderSettings(TextPorts.of(Signature.of(graph)), 1024)


@functools.cache
def compiled(name):
    graph = transformer(window=WINDOW)
    return device(name).compile(graph), settings_of(graph)


def prompt(length, seed=0):
    return np.random.default_rng(seed).integers(0, 256, length).tolist()


def start_engine(name="CPU", most_bytes=np.inf):
    budget = SequenceStates(most_bytes)
    return Engine(lambda work, deadline: work(compiled(name)[0]), budget), budget


def ask(tokens, count, name="CPU"):
    return TokenRequest(compiled(name)[1], tokens, len(tokens), Sampling(temperature=0), count, frozenset(), 3)


def answer(engine, request):
    """Return the draws, and the last reply."""
    identity = str(id(request))
    draws = list((new := engine.poll(Poll(identity, request))).draws)
    while len(draws) < request.max_tokens:
        draws += (new := engine.poll(Poll(identity))).draws
    return draws, new


def watch_steps(monkeypatch, action):
    decode = PagedDecoder.decode

    def watched(decoder, context, rows, *rest):
        action(rows)
        return decode(decoder, context, rows, *rest)

    monkeypatch.setattr(PagedDecoder, "decode", watched)


@pytest.mark.parametrize("name", ["CPU", pytest.param("GPU", marks=pytest.mark.sweep)])
def test_rows_of_different_lengths_get_the_references_logits(name):
    logits = {}
    for each in (name, "REF"):
        executable, settings = compiled(each)
        decoder, lengths = open_decoder(executable, settings), (3, 40, 600)
        caches = [decoder.decode(executable, [Row(None, 0, prompt(n))], None).caches[0] for n in lengths]
        rows = [Row(cache, n, [7]) for cache, n in zip(caches, lengths, strict=True)]
        batches = [rows] if decoder.name == "paged" else [[row] for row in rows]
        logits[decoder.name] = np.vstack([decoder.decode(executable, batch, None).logits for batch in batches])
        if decoder.name == "paged":
            likeliest = decoder.decode(executable, rows, None, is_greedy=True).likeliest
    np.testing.assert_allclose(logits["paged"], logits["stateful_calls"], atol=2e-5)
    assert likeliest == logits["paged"].argmax(1).tolist()


@pytest.mark.parametrize("name", ["CPU", pytest.param("GPU", marks=pytest.mark.sweep)])
def test_a_greedy_step_takes_the_first_of_a_tie_and_no_token_from_logits_that_are_not_finite(name):
    def generate(changes):
        graph, offsets = transformer(layers=1), np.zeros(258)
        offsets[list(changes)] = list(changes.values())
        logits = layer("Add", graph.outputs[0].value, constant("offsets", offsets, DType.f32))
        executable = device(name).compile(replace(graph, outputs=(Port("logits", logits),)))
        request = replace(ask(prompt(3), 1), top_logprobs=None)
        return answer(Engine(lambda work, deadline: work(executable)), request)[0][0].token

    assert generate({200: 1e30, 7: 1e30}) == 7
    for value in (np.nan, np.inf):
        with pytest.raises(DeviceError, match=f"hold {value}"):
            generate({130: value})


def test_an_answer_has_the_same_bits_alone_in_a_batch_and_after_a_cached_prefix(monkeypatch):
    requests = [ask(prompt(length, length), 40) for length in (1, 17, 129, 270, 600)]
    alone = [answer(start_engine()[0], request)[0] for request in requests]
    steps, (engine, _) = [], start_engine()
    watch_steps(monkeypatch, lambda rows: steps.append((len(rows), len(rows[0].tokens))))
    with ThreadPoolExecutor(len(requests)) as threads:
        together = list(threads.map(functools.partial(answer, engine), requests))
    assert [draws for draws, _ in together] == alone
    assert max(rows for rows, _ in steps) > 2
    last_chunk = max(n for n, (_, count) in enumerate(steps) if count > 1)
    assert any(count == 1 for _, count in steps[:last_chunk]), "the long prompt stalled the running answers"

    tokens = requests[3].tokens + [draw.token for draw in alone[3][:30]]
    draws, new = answer(engine, ask(tokens, 10))
    assert (draws, new.cached_tokens, new.engine) == (alone[3][30:], 288, "paged")
    assert answer(engine, ask([1, *tokens[1:]], 1))[1].cached_tokens == 0


def test_a_small_model_keeps_few_prefixes(monkeypatch):
    monkeypatch.setattr("twinfer.runtime.generation.paged_decoding._PREFIX_BYTES", (0, np.inf))
    engine, tokens = start_engine()[0], prompt(900)
    weights = [node.op.data.nbytes for node in transformer(window=WINDOW).nodes if isinstance(node.op, Constant)]
    answer(engine, ask(tokens, 1))
    assert 0 < answer(engine, ask(tokens, 1))[1].cached_tokens <= sum(weights) / 2 / PAGE_BYTES * 16 < 800


def test_answers_wait_for_memory_and_one_that_never_fits_is_refused(monkeypatch):
    requests = [ask(prompt(30, seed), 40) for seed in range(4)]
    alone = [answer(start_engine()[0], request)[0] for request in requests]
    engine, budget = start_engine(most_bytes=7 * PAGE_BYTES)
    pool, used = compiled("CPU")[0].native_context.model.cache.pool, []
    until(lambda: gc.collect() >= 0 and not pool.used_bytes)  # earlier engines keep their prefixes until then
    watch_steps(monkeypatch, lambda rows: used.append(pool.used_bytes))
    with ThreadPoolExecutor(4) as threads:
        assert [draws for draws, _ in threads.map(functools.partial(answer, engine), requests)] == alone
    assert 5 * PAGE_BYTES <= max(used) <= 7 * PAGE_BYTES
    with pytest.raises(LimitError, match="--memory-budget"):
        answer(engine, ask(prompt(120), 1))
    engine.close()
    until(lambda: not budget._bytes and not pool.used_bytes)


def test_answers_take_turns_when_the_device_itself_is_full(monkeypatch):
    def refuse_batches(rows):
        refused.append(len(rows) > 1)
        if refused[-1]:
            raise NoRoomError("the card is full")

    requests, refused = [ask(prompt(5, seed), 40) for seed in range(3)], []
    alone = [answer(start_engine()[0], request)[0] for request in requests]
    watch_steps(monkeypatch, refuse_batches)
    with ThreadPoolExecutor(3) as threads:
        assert [x for x, _ in threads.map(functools.partial(answer, start_engine()[0]), requests)] == alone
    assert any(refused)


def test_a_caller_that_leaves_stops_only_its_own_answer():
    engine, _ = start_engine()
    expected = answer(engine, ask(prompt(5), 60))[0]
    with ThreadPoolExecutor(1) as threads:
        staying = threads.submit(answer, engine, ask(prompt(5), 60))
        with pytest.raises(DeadlineError, match="given up"):
            engine.poll(Poll("leaver", ask(prompt(1000, 1), 20)), Deadline(np.inf, lambda: True))
        assert staying.result()[0] == expected
    until(lambda: not engine.is_busy)


@pytest.mark.parametrize(
    ("graph", "reason"),
    [
        (unrecognised(), "no KV cache"),
        (transformer(layers=1, slope=0.1), "more than a causal window"),
    ],
)
def test_a_model_that_is_not_recognised_still_generates_and_says_why(graph, reason):
    replies = []
    for name in ("CPU", "REF"):
        executable = device(name).compile(graph)
        engine = Engine(lambda work, deadline, executable=executable: work(executable))
        replies.append(answer(engine, replace(ask(prompt(9), 4), settings=settings_of(graph), top_logprobs=None)))
    (draws, new), (expected, _) = replies
    assert (draws, new.engine) == (expected, "stateful_calls")
    assert reason in new.warning
