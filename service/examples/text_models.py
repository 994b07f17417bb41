"""Toy models for the text routes. They have learnt nothing, and each byte of a text is one token."""

import json
from pathlib import Path

import numpy as np

from twinfer.runtime.boundary import constant, parameter
from twinfer.runtime.dtypes import DType
from twinfer.runtime.generation import export_files
from twinfer.runtime.graph import Extent, Graph, Value
from twinfer.service.examples.building import build_graph, build_layer

_END, _END_TEXT = 256, "</s>"
_VOCABULARY = _END + 1
_CERTAIN = 30
"""A logit this far above the others is chosen at any usual temperature."""


def write_tokenizer(folder: Path) -> None:
    """Write a tokenizer that ends each text with </s>, and a chat template that does so with the last message."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: n for n, letter in enumerate(letters)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens([_END_TEXT])
    tokenizer.post_processor = processors.TemplateProcessing(
        single=f"$A {_END_TEXT}", pair=f"$A {_END_TEXT} $B:1 {_END_TEXT}:1", special_tokens=[(_END_TEXT, _END)]
    )
    tokenizer.save(str(folder / export_files.TOKENIZER))
    config = {"eos_token": _END_TEXT, "pad_token": _END_TEXT, "chat_template": "{{ messages[-1].content + eos_token }}"}
    (folder / export_files.TOKENIZER_CONFIG).write_text(json.dumps(config), encoding="utf-8")


def parrot() -> Graph:
    """Build a language model that reads its prompt back from its cache."""
    ids, _, positions = inputs = _declare_inputs("input_ids", "attention_mask", "position_ids")
    variable = {"variable_id": "cache", "variable_type": DType.i64, "variable_shape": (Extent(), Extent())}
    past = build_layer("past", "ReadValue", np.zeros((1, 0), np.int64), **variable)
    history = build_layer("history", "Concat", past, ids, axis=1)
    is_end = build_layer("ends", "Convert", build_layer("is_end", "Equal", history, _END), destination_type=DType.i64)
    is_prompt = build_layer("is_prompt", "Equal", build_layer("ends_so_far", "CumSum", is_end, 1), 0)
    counted = build_layer("counted", "Convert", is_prompt, destination_type=DType.i64)
    length = build_layer("length", "ReduceSum", counted, [1], keep_dims=True)
    place = build_layer("place", "Maximum", build_layer("offset", "Subtract", positions, length), 0)
    recalled = build_layer("recall", "Gather", history, place, 1, batch_dims=1)
    logits = _mark_tokens("logits", recalled, _CERTAIN)
    return build_graph(inputs, [logits], build_layer("keep", "Assign", history, variable_id="cache"))


def letter_counts() -> Graph:
    """Build an embedding model, whose vector for a text says how often each byte occurs in it."""
    ids, _ = inputs = _declare_inputs("input_ids", "attention_mask")
    return build_graph(inputs, [_mark_tokens("last_hidden_state", ids, 1)])


def letter_overlap() -> Graph:
    """Build a reranker, whose logit is the cosine between the byte counts of the query and the document."""
    ids, mask, types = inputs = _declare_inputs("input_ids", "attention_mask", "token_type_ids")
    marks = _mark_tokens("marks", ids, 1)
    in_document = build_layer("in_document", "Multiply", mask, types)

    def count(name: str, chosen: Value) -> Value:
        weights = build_layer(f"{name}.weights", "Convert", chosen, destination_type=DType.f32)
        counts = build_layer(f"{name}.counts", "MatMul", build_layer(f"{name}.row", "Unsqueeze", weights, 1), marks)
        return build_layer(name, "NormalizeL2", counts, [2], eps=1e-6, eps_mode="add")

    query = count("query", build_layer("in_query", "Subtract", mask, in_document))
    products = build_layer("products", "Multiply", query, count("document", in_document))
    return build_graph(inputs, [build_layer("logits", "ReduceSum", products, [2])])


def _declare_inputs(*names: str) -> list[Value]:
    return [parameter(name, DType.i64, (Extent(), Extent())) for name in names]


def _mark_tokens(name: str, ids: Value, height: float) -> Value:
    on, off = constant(f"{name}.on", height, DType.f32), constant(f"{name}.off", 0, DType.f32)
    return build_layer(name, "OneHot", ids, _VOCABULARY, on, off, axis=-1)
