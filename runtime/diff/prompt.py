"""The steps of a diff on a prompt. Every device is fed the baseline's tokens, so a near tie is no fault."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from twinfer.runtime.analysis.signature import Signature
from twinfer.runtime.boundary import constant
from twinfer.runtime.diff.report import PromptSummary
from twinfer.runtime.diff.request import MAX_STEPS, DiffRequest, Step, Tensors
from twinfer.runtime.diff.steps import DEFAULT_STEPS
from twinfer.runtime.errors import DeviceError, InputError, ModelError
from twinfer.runtime.generation.ports import TextPorts, TextTask
from twinfer.runtime.generation.sampling import Sampling
from twinfer.runtime.graph import Graph, Node, Port, Value
from twinfer.runtime.ops.movement.slicing import Slice

if TYPE_CHECKING:
    from twinfer.runtime.generation.tokenizer import Tokenizer

MOST_LOGITS = 1 << 22
"""Of a long prompt, only the last positions are compared, which have this many logits at most."""


@dataclass(frozen=True)
class Prompt:
    """A prompt is a request's `steps`. The first step takes all of its tokens, so step n gives token n's logits."""

    text: str
    tokens: Sequence[int]
    is_chat: bool
    max_tokens: int
    end_tokens: frozenset[int]
    sampling: Sampling
    """It is greedy, with the penalties that the folder sets."""
    tokenizer: Tokenizer
    ports: TextPorts
    logits: str
    """The output of this name holds the logits."""

    def __call__(self, steps: Sequence[Step]) -> Tensors | None:
        """Return the inputs of the step after these, or None once the answer has ended."""
        answer = [step.inputs[self.ports.inputs["input_ids"].name].item() for step in steps[1:]]
        if steps:
            answer.append(self.choose(steps[-1].outputs[self.logits], answer))
        if self._has_ended(answer):
            return None
        names = (spec.name for spec in self.ports.inputs.values())
        return list(zip(names, self._make_inputs(answer), strict=True))

    def trim_outputs(self, outputs: list[np.ndarray]) -> list[np.ndarray]:
        """Return a step's outputs with the logits of only those positions that are compared."""
        return [
            array[:, -self._compared :].copy() if n == self.ports.token_output and array.ndim == 3 else array
            for n, array in enumerate(outputs)
        ]

    def trim_graph(self, graph: Graph) -> Graph:
        """Return the graph whose outputs are trimmed as by `trim_outputs`."""
        if len(self.tokens) <= self._compared:
            return graph
        settings = [constant("last_positions", [n]) for n in (-self._compared, np.iinfo(np.int32).max, 1, 1)]

        def trim(port: Port) -> Port:
            return replace(port, value=Value(Node("last_positions", Slice(), (port.value, *settings))))

        return replace(graph, outputs=tuple(trim(y) if y.name == self.logits else y for y in graph.outputs))

    def summarise(self) -> PromptSummary:
        return PromptSummary(self.text, len(self.tokens), self.max_tokens)

    def score(self, logits: np.ndarray, answer: Sequence[int]) -> np.ndarray:
        """Return a score for each token that may follow the answer so far, from that step's output."""
        if logits.ndim != 3 or not logits.size or self.ports.vocabulary_size not in (None, logits.shape[2]):
            raise DeviceError(f"no token can be chosen from logits of shape {list(logits.shape)}")
        return self.sampling.penalise(logits[0, -1], np.array([*self.tokens, *answer]), len(self.tokens))

    def choose(self, logits: np.ndarray, answer: Sequence[int]) -> int:
        return int(self.score(logits, answer).argmax())

    def read_answer(self, logits: Sequence[np.ndarray]) -> list[int]:
        """Return the answer of the device that settled the steps, from its logits at each."""
        answer: list[int] = []
        for each in logits:
            answer.append(self.choose(each, answer))
        return answer

    def generate(self, run: Callable[[list[np.ndarray], int], list[np.ndarray]]) -> list[int]:
        """Return the answer of a device that is fed its own tokens. `run` takes a step's inputs and its number."""
        assert self.ports.token_output is not None
        answer: list[int] = []
        while not self._has_ended(answer):
            answer.append(self.choose(run(self._make_inputs(answer), len(answer))[self.ports.token_output], answer))
        return answer

    def spell(self, token: int) -> str:
        """Return one token's text, with escapes for bytes that are only part of a character."""
        return self.tokenizer.spell(token).decode(errors="backslashreplace")

    def decode(self, answer: Sequence[int]) -> list[str]:
        """Return the text that each token adds to an answer."""
        from twinfer.runtime.generation.tokenizer import Detokenizer

        detokenizer = Detokenizer(self.tokenizer, () if self.is_chat else self.tokens)
        *pieces, last = ("" if token in self.end_tokens else detokenizer.push(token) for token in answer)
        return [*pieces, last + detokenizer.decode_pending()]

    @property
    def _compared(self) -> int:
        return max(MOST_LOGITS // (self.ports.vocabulary_size or self.tokenizer.size), 1)

    def _has_ended(self, answer: Sequence[int]) -> bool:
        return len(answer) == self.max_tokens or not self.end_tokens.isdisjoint(answer[-1:])

    def _make_inputs(self, answer: Sequence[int]) -> list[np.ndarray]:
        mask = np.ones((1, len(self.tokens) + len(answer)), np.int64)
        return self.ports.make_inputs(np.array([answer[-1:] or self.tokens]), mask)


def prompt_of(request: DiffRequest) -> Prompt | None:
    return request.steps if isinstance(request.steps, Prompt) else None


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
    assert text.ports.token_output is not None
    logits = signature.outputs[text.ports.token_output].name
    if request.outputs and text.ports.token_output not in map(signature.output_index, request.outputs):
        raise InputError(f"a `prompt` is judged by {logits!r}, so `outputs` cannot leave that out")
    is_chat = text.template is not None
    tokens = text.encode_chat([{"role": "user", "content": prompt}]) if is_chat else text.encode(prompt, "prompt").ids
    count = min(DEFAULT_STEPS, text.context - len(tokens)) if max_tokens is None else max_tokens
    greedy = text.start(tokens, is_chat=is_chat, max_tokens=count, temperature=0).request
    steps = Prompt(
        prompt, tokens, is_chat, count, greedy.end_tokens, greedy.sampling, text.tokenizer, text.ports, logits
    )
    return replace(request, steps=steps)
