"""Generating with the library, from folders as exporters and people leave them."""

import json
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from building import layer
from text_models import ANY, TABLE, TEMPLATE, decoder, encoder, export, greedy, reciter, special
from transformer import transformer

import twinfer
from twinfer.runtime.generation.decoding import PlainDecoder
from twinfer.runtime.generation.ports import needs_whole_prompt
from twinfer.runtime.generation.tokenizer import Detokenizer, Tokenizer
from twinfer.runtime.graph import Port

HELLO = [{"role": "user", "content": "hi"}]


@pytest.fixture
def folder(tmp_path):
    return export(tmp_path, decoder())


def generate(folder, prompt, device="REF", **settings):
    model = twinfer.load(folder / "openvino_model.xml", device)
    return list(model.generate(prompt, **{"temperature": 0, "max_tokens": 6, **settings}))


@pytest.mark.parametrize("device", ["REF", "CPU"])
def test_a_prompt_in_chunks_gives_the_whole_prompts_answer(folder, device):
    for prompt in ("x" * 127, "xy" * 64, "long " * 60):
        assert "".join(generate(folder, prompt, device)) == greedy(prompt, 6)


def test_a_chat_gets_one_begin_token(folder):
    assert "".join(generate(folder, HELLO)) == greedy("u:hi;a:", 6)


def test_characters_come_whole_and_a_cut_one_is_replaced(tmp_path):
    folder = export(tmp_path, reciter("a🌊é"))
    assert generate(folder, "", max_tokens=20) == ["a", "🌊", "é"]
    assert generate(folder, "", max_tokens=3) == ["a", "\ufffd"]


def test_sentencepiece_keeps_its_spaces_and_joins_its_bytes(tmp_path):
    pieces = ["<s>", "▁a", "▁b", "<0xC3>", "<0xA9>"]
    steps = [{"type": "Replace", "pattern": {"String": "▁"}, "content": " "}, {"type": "ByteFallback"}]
    steps += [{"type": "Fuse"}, {"type": "Strip", "content": " ", "start": 1, "stop": 0}]
    pieces += [name for byte in range(256) if (name := f"<0x{byte:02X}>") not in pieces]
    document = {
        "version": "1.0",
        "added_tokens": [special(0, "<s>")],
        "decoder": {"type": "Sequence", "decoders": steps},
        "model": {"type": "BPE", "byte_fallback": True, "vocab": {x: n for n, x in enumerate(pieces)}, "merges": []},
    }
    (tmp_path / "tokenizer.json").write_text(json.dumps(document))
    tokenizer = Tokenizer(tmp_path)
    assert list(map(Detokenizer(tokenizer).push, [1, 0, 2, 3, 4, 3, 4])) == ["a", "", " b", "", "é", "", "é"]
    assert Detokenizer(tokenizer, [1, 3, 4]).push(2) == " b"
    assert [tokenizer.spell(1), tokenizer.spell(3)] == [b" a", b"\xc3"]


def test_the_generation_config_gives_defaults_and_end_tokens(folder):
    answer = greedy("", 5)
    config = folder / "generation_config.json"
    config.write_text(json.dumps({"do_sample": False, "max_new_tokens": 5, "num_beams": 4}))
    with pytest.warns(UserWarning, match="num_beams"):
        assert "".join(generate(folder, "", temperature=None, max_tokens=None)) == answer
    config.write_text(json.dumps({"eos_token_id": [0, ord(answer[3])]}))
    assert "".join(generate(folder, "")) == answer[: answer.index(answer[3])]
    config.write_text(json.dumps({"suppress_tokens": [ord(answer[0])]}))
    assert answer[0] not in generate(folder, "")


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("chat_template.jinja", "\ufeff{% generation %}\r\n" + TEMPLATE + "{% endgeneration %}\r\n"),
        ("chat_template.json", json.dumps({"chat_template": TEMPLATE})),
        (
            "tokenizer_config.json",
            json.dumps({"bos_token": "<s>", "chat_template": [{"name": "default", "template": TEMPLATE}]}),
        ),
    ],
)
def test_a_template_is_found_wherever_exporters_put_it(folder, name, text):
    (folder / "chat_template.jinja").unlink()
    (folder / name).write_bytes(text.encode())
    assert "".join(generate(folder, HELLO)) == greedy("u:hi;a:", 6)


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("tokenizer.json", None, "there is no tokenizer.json"),
        ("tokenizer.json", b"version 1\noid sha256:0", "tokenizer.json is malformed"),
        ("tokenizer_config.json", "{}".encode("utf-16"), "tokenizer_config.json is not UTF-8"),
        ("generation_config.json", b'{"eos_token_id": "x"}', "generation_config.json is malformed: eos_token_id"),
        ("generation_config.json", b'{"top_p": 7}', "in generation_config.json, top_p is 7"),
        ("config.json", b"", "config.json is malformed"),
        ("chat_template.jinja", None, "no chat template"),
        ("chat_template.jinja", b"\n{% if %}", "chat_template.jinja is malformed at line 2"),
        ("chat_template.jinja", b"{{ raise_exception('roles must alternate') }}", "roles must alternate"),
        ("chat_template.jinja", b"{{ messages.__class__.__name__ }}", "SecurityError"),
    ],
)
def test_a_missing_or_broken_file_is_named(folder, name, content, cause):
    (folder / name).unlink() if content is None else (folder / name).write_bytes(content)
    with pytest.raises((twinfer.ModelError, twinfer.InputError), match=cause):
        generate(folder, HELLO)


def test_the_context_is_the_models_or_else_the_tokenizers(tmp_path):
    for config, stated, context in [({"n_positions": 9}, 5, 9), ({}, 5, 5), ({}, 10**30, 2048)]:
        export(tmp_path, decoder(), config=config, tokenizer_config={"model_max_length": stated})
        with pytest.raises(twinfer.InputError, match=f"context of {context}$"):
            generate(tmp_path, "x", max_tokens=5000)


def test_an_encoder_does_not_generate(tmp_path):
    with pytest.raises(twinfer.InputError, match="for embeddings, not for generation"):
        generate(export(tmp_path, encoder()), "x")


def test_logits_that_are_not_numbers_give_no_token(tmp_path):
    with pytest.raises(twinfer.DeviceError, match="hold nan"):
        generate(export(tmp_path, decoder(TABLE * np.nan)), "x")


def test_a_state_of_fixed_size_gets_its_prompt_whole(tmp_path):
    assert not needs_whole_prompt(decoder())
    model = twinfer.load(export(tmp_path, decoder(state_shape=(1, ANY))) / "openvino_model.xml", "REF")
    assert PlainDecoder(model._text.decoding, "").count_chunk_tokens(128) > 300


def test_a_model_that_scales_by_its_largest_position_gets_its_prompt_whole():
    graph = transformer()
    assert not needs_whole_prompt(graph)
    longest = layer("ReduceMax", layer("Add", graph.inputs[2].value, 1), [0, 1])
    assert needs_whole_prompt(replace(graph, outputs=(*graph.outputs, Port("longest", longest))))


def test_the_text_libraries_are_imported_only_for_text():
    modules = "twinfer._api, twinfer.service.cli, twinfer.service.http.app"
    program = f"import sys, {modules}; print(sorted({{'tokenizers', 'jinja2'}} & set(sys.modules)))"
    assert subprocess.check_output([sys.executable, "-P", "-c", program], text=True) == "[]\n"
