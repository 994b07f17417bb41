"""Tiny export folders, whose answers can be worked out by hand. Each byte of a text is one token."""

import json

import numpy as np
from building import layer

from twinfer.runtime.boundary import constant, parameter
from twinfer.runtime.dtypes import DType
from twinfer.runtime.graph import Extent, Graph, Port
from twinfer.runtime.ir.writer import write_model

ANY = Extent()
BEGIN, END, VOCABULARY, CONTEXT = 256, 257, 258, 400
TEMPLATE = "{{ bos_token }}{% for m in messages %}{{ m.role[0] }}:{{ m.content }};{% endfor %}a:"
TABLE = np.random.default_rng(0).normal(size=(97, VOCABULARY)).astype(np.float32)
TABLE[:, ord("z") + 1 :] -= 50
TABLE[:, : ord("a")] -= 50
VECTORS = np.random.default_rng(1).normal(size=(VOCABULARY, 4)).astype(np.float32)


def special(token, content):
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    return {"id": token, "content": content, "special": True, **flags}


def byte_tokenizer():
    """It puts <s> before a text. Its file also asks for padding and truncation, as many do."""
    hidden = iter(range(256, 512))
    letters = [chr(b if 32 < b < 127 or (b > 160 and b != 173) else next(hidden)) for b in range(256)]
    level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
    single = [{"SpecialToken": {"id": "<s>", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}]
    return {
        "version": "1.0",
        "truncation": {"direction": "Right", "max_length": 4, "strategy": "LongestFirst", "stride": 0},
        "added_tokens": [special(BEGIN, "<s>"), special(END, "</s>")],
        "pre_tokenizer": level,
        "decoder": level,
        "post_processor": {
            "type": "TemplateProcessing",
            "single": single,
            "pair": [*single, {"Sequence": {"id": "B", "type_id": 1}}],
            "special_tokens": {"<s>": {"id": "<s>", "ids": [BEGIN], "tokens": ["<s>"]}},
        },
        "model": {"type": "BPE", "vocab": {letter: n for n, letter in enumerate(letters)}, "merges": []},
    }


def export(folder, graph, **files):
    """`files` are further JSON files, by their stems."""
    folder.mkdir(parents=True, exist_ok=True)
    write_model(graph, folder / "openvino_model.xml")
    usual = {
        "tokenizer": byte_tokenizer(),
        "tokenizer_config": {"bos_token": {"content": "<s>"}, "eos_token": "</s>", "pad_token": "</s>"},
        "config": {"model_type": "tiny", "max_position_embeddings": CONTEXT},
    }
    for stem, document in (usual | files).items():
        (folder / f"{stem}.json").write_text(json.dumps(document))
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return folder


def _inputs(*names, shape=(ANY, ANY)):
    return [parameter(name, DType.i64, shape) for name in names]


def _graph(inputs, name, output, *sinks):
    ports = tuple(Port(x.node.name, x) for x in inputs)
    return Graph(ports, (Port(name, output),), sinks=tuple(sink.node for sink in sinks))


def decoder(table=TABLE, weight=1, state_shape=(ANY, ANY)):
    """The logits are the table's row at the position plus `weight` times the sum of all tokens so far."""
    mask, ids, positions = _inputs("attention_mask", "input_ids", "position_ids")
    beams = parameter("beam_idx", DType.i32, (ANY,))
    empty = constant("empty", np.zeros((1, 0), np.int64))
    past = layer("ReadValue", empty, variable_id="past", variable_type=DType.i64, variable_shape=state_shape)
    history = layer("Concat", layer("Gather", past, beams, 0), ids, axis=1)
    total = layer("ReduceSum", layer("Multiply", history, mask), [1], keep_dims=True)
    row = layer("FloorMod", layer("Add", layer("Multiply", total, weight), positions), len(table))
    logits = layer("Gather", constant("table", table, DType.f32), row, 0, name="head")
    return _graph([mask, ids, positions, beams], "logits", logits, layer("Assign", history, variable_id="past"))


def logits_after(tokens):
    return TABLE[(sum(tokens) + len(tokens) - 1) % len(TABLE)]


def greedy(prompt, count):
    """What `decoder()` writes after this text, which follows <s>."""
    tokens = [BEGIN, *prompt.encode()]
    for _ in range(count):
        tokens.append(int(logits_after(tokens).argmax()))
    return bytes(tokens[-count:]).decode()


def reciter(text):
    """A decoder that says this text and then </s>, from wherever the prompt leaves off."""
    return decoder(50 * np.eye(VOCABULARY, dtype=np.float32)[[*text.encode(), END]], weight=0)


def encoder(shape=(ANY, ANY)):
    """Each token's state is its vector."""
    ids, mask = _inputs("input_ids", "attention_mask", shape=shape)
    return _graph([ids, mask], "last_hidden_state", layer("Gather", constant("vectors", VECTORS, DType.f32), ids, 0))


def reranker():
    """The logit is a thousandth of the sum of the second text's tokens."""
    ids, mask, types = _inputs("input_ids", "attention_mask", "token_type_ids")
    total = layer("ReduceSum", layer("Multiply", layer("Multiply", ids, mask), types), [1], keep_dims=True)
    logit = layer("Divide", layer("Convert", total, destination_type=DType.f32), constant("scale", 1000, DType.f32))
    return _graph([ids, mask, types], "logits", logit)
