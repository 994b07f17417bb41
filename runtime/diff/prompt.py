"""The steps of a diff on a prompt. Every device is fed the baseline's tokens, so a near tie is no fault."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from twinfer.runtime.analysis.signature import Signature
from twinfer.runtime.diff.request import MAX_STEPS, DiffRequest, Step, Tensors
from twinfer.runtime.diff.steps import DEFAULT_STEPS
from twinfer.runtime.errors import InputError, ModelError
from twinfer.runtime.generation.engine import Generation
from twinfer.runtime.generation.ports import TextTask


def apply_prompt(
    request: DiffRequest, prompt: str | None, max_tokens: int | None, xml: Path, signature: Signature
) -> DiffRequest:
    """Return the request with a step for each token of the baseline's greedy answer, if there is a prompt."""
    if prompt is None:
        if max_tokens is not None:
            raise InputError("`max_tokens` needs a `prompt`")
        return request
    from twinfer.runtime.generation.text_model import TextModel

    for name in ("inputs", "expected", "shapes", "steps", "sweep"):
        if getattr(request, name):
            raise InputError(f"a `prompt` settles every input, so it cannot go with `{name}`")
    if max_tokens is not None and max_tokens > MAX_STEPS:
        raise InputError(f"`max_tokens` is {max_tokens}, but a sequence has at most {MAX_STEPS} steps")
    try:
        text = TextModel(xml.parent, signature)
    except ModelError as error:
        raise ModelError(f"the model cannot take a `prompt`: {error}") from None
    text.require(TextTask.GENERATION)
    is_chat = text.template is not None
    tokens = text.encode_chat([{"role": "user", "content": prompt}]) if is_chat else text.encode(prompt, "prompt").ids
    count = min(DEFAULT_STEPS, text.context - len(tokens)) if max_tokens is None else max_tokens
    generation = text.start(tokens, is_chat=is_chat, max_tokens=count, temperature=0)
    assert text.ports.token_output is not None
    logits = signature.outputs[text.ports.token_output].name
    return replace(request, steps=partial(_choose_next_step, generation, logits))


def _choose_next_step(generation: Generation, logits: str, steps: Sequence[Step]) -> Tensors | None:
    """Return the inputs of the step after these. The first step takes the whole prompt, so step n gives token n."""
    specs = generation.ports.inputs
    fed = np.concatenate([np.empty(0, np.int64), *(step.inputs[specs["input_ids"].name][0] for step in steps)])
    new = generation.tokens
    if steps:
        new = [generation.sampling.choose_token(steps[-1].outputs[logits][0, -1], fed, generation.prompt_length)]
        if len(steps) == generation.max_tokens or new[0] in generation.end_tokens:
            return None
    inputs = generation.ports.make_inputs(np.array([new]), np.ones((1, len(fed) + len(new)), np.int64))
    return [(spec.name, array) for spec, array in zip(specs.values(), inputs, strict=True)]
