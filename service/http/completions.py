"""Chat and text completions in OpenAI's form: whole, or as the chunks of a stream."""

from __future__ import annotations

import asyncio
import contextlib
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Sequence
from typing import TYPE_CHECKING, Any

from twinfer.runtime.generation.answers import Delta, Generation
from twinfer.runtime.generation.errors import ParameterError
from twinfer.runtime.generation.ports import TextTask
from twinfer.service.dataplane.text import TextCall, TextPlane
from twinfer.service.schemas.text import MAX_CHOICES, ChatRequest, CompletionRequest, GenerationRequest, list_texts

if TYPE_CHECKING:
    from twinfer.runtime.generation.text_model import TextModel

Document = dict[str, Any]

_DEFAULT_COMPLETION_TOKENS = 16
_LEAST_LOGPROB = -9999.0
"""OpenAI writes this for a token that cannot occur, as JSON has no infinity."""


def describe_run(call: TextCall) -> Document:
    """Return what a reply says beyond OpenAI's fields: who computed it, and how."""
    facts = {"device": call.answered_by, "fallback_layers": call.fallback_layers}
    if new := call.new_tokens:
        return facts | {"engine": new.engine, "warnings": [*call.text.warnings, *filter(None, [new.warning])]}
    return facts


class Completion(ABC):
    """A completion answers one request. Its choices are generated one after another."""

    id_prefix: str
    whole_object: str
    chunk_object: str

    def __init__(self, plane: TextPlane, request: GenerationRequest) -> None:
        self.request = request
        self._plane = plane
        self._head = {"id": self.id_prefix + uuid.uuid4().hex, "created": int(time.time()), "model": request.model}

    async def reply(self) -> Document:
        async with self._plane.open(self.request.model, TextTask.GENERATION, self.request.device) as call:
            generations = await asyncio.to_thread(self._start, call.text)
            choices = []
            for index, generation in enumerate(generations):
                deltas = [delta async for delta in self._plane.generate(call, generation)]
                choices.append(await asyncio.to_thread(self._write_choice, call.text, index, deltas, 0, True))
            return self._wrap(call, self.whole_object, choices) | {"usage": self._count_usage(generations)}

    async def stream(self) -> AsyncGenerator[Document]:
        """Yield the chunks. The first comes with the first token, so that a failure before it can have a status."""
        wants_usage = self.request.stream_options.include_usage
        async with self._plane.open(self.request.model, TextTask.GENERATION, self.request.device) as call:
            generations = await asyncio.to_thread(self._start, call.text)
            for index, generation in enumerate(generations):
                offset = 0
                async with contextlib.aclosing(self._plane.generate(call, generation)) as deltas:
                    async for delta in deltas:
                        choices = self._open_choice(index) if generation.answer_length == 1 else []
                        if any(delta):
                            choices.append(self._write_choice(call.text, index, [delta], offset, False))
                        offset += len(delta.text)
                        for choice in choices:
                            chunk = self._wrap(call, self.chunk_object, [choice])
                            yield chunk | {"usage": None} if wants_usage else chunk
            if wants_usage:
                yield self._wrap(call, self.chunk_object, []) | {"usage": self._count_usage(generations)}

    @abstractmethod
    def _start(self, text: TextModel) -> list[Generation]:
        """Return a generation for each choice. This blocks."""

    @abstractmethod
    def _write_choice(
        self, text: TextModel, index: int, deltas: Sequence[Delta], offset: int, is_whole: bool
    ) -> Document:
        """Return the choice for these tokens, whose text starts at `offset` in the answer."""

    def _open_choice(self, index: int) -> list[Document]:
        """Return the chunks' choices that come before an answer's text."""
        return []

    def _wrap(self, call: TextCall, kind: str, choices: list[Document]) -> Document:
        return {**self._head, "object": kind, "choices": choices, "twinfer": describe_run(call)}

    def _count_usage(self, generations: Sequence[Generation]) -> Document:
        firsts = generations[:: self.request.n]
        prompt = sum(generation.prompt_length for generation in firsts)
        answer = sum(generation.answer_length for generation in generations)
        counts = {"prompt_tokens": prompt, "completion_tokens": answer, "total_tokens": prompt + answer}
        cached = sum(generation.latest.cached_tokens for generation in firsts if generation.latest)
        return counts | {"prompt_tokens_details": {"cached_tokens": cached}}


class ChatCompletion(Completion):
    id_prefix, whole_object, chunk_object = "chatcmpl-", "chat.completion", "chat.completion.chunk"
    request: ChatRequest

    def _start(self, text: TextModel) -> list[Generation]:
        request = self.request
        if request.top_logprobs and not request.logprobs:
            raise ParameterError("top_logprobs needs logprobs to be true", "top_logprobs")
        prompt = text.encode_chat([message.flatten() for message in request.messages], request.chat_template_kwargs)
        own: Document = {"is_chat": True, "top_logprobs": request.top_logprobs if request.logprobs else None}
        if request.max_completion_tokens is not None:
            own |= {"max_tokens": request.max_completion_tokens, "limit_name": "max_completion_tokens"}
        return [text.start(prompt, **request.list_settings(choice) | own) for choice in range(request.n)]

    def _open_choice(self, index: int) -> list[Document]:
        delta = {"role": "assistant", "content": ""}
        return [{"index": index, "delta": delta, "logprobs": None, "finish_reason": None}]

    def _write_choice(
        self, text: TextModel, index: int, deltas: Sequence[Delta], offset: int, is_whole: bool
    ) -> Document:
        content = {"content": "".join(delta.text for delta in deltas)}
        body = {"message": {"role": "assistant", **content}} if is_whole else {"delta": content}
        logprobs = None
        if self.request.logprobs:
            listed = ([_describe_token(text, *entry) for entry in delta.logprobs] for delta in deltas)
            logprobs = {"content": [{**chosen, "top_logprobs": top} for chosen, *top in listed]}
        return {"index": index, **body, "logprobs": logprobs, "finish_reason": deltas[-1].finish_reason}


class TextCompletion(Completion):
    id_prefix, whole_object, chunk_object = "cmpl-", "text_completion", "text_completion"
    request: CompletionRequest

    def _start(self, text: TextModel) -> list[Generation]:
        request = self.request
        generations = []
        for given in list_texts(request.prompt, "prompt", MAX_CHOICES // request.n):
            prompt = text.encode(given, "prompt").ids
            own: Document = {"is_chat": False, "top_logprobs": request.logprobs}
            if request.max_tokens is None:
                own["max_tokens"] = min(_DEFAULT_COMPLETION_TOKENS, text.context - len(prompt))
            generations += [text.start(prompt, **request.list_settings(choice) | own) for choice in range(request.n)]
        return generations

    def _write_choice(
        self, text: TextModel, index: int, deltas: Sequence[Delta], offset: int, is_whole: bool
    ) -> Document:
        logprobs = None if self.request.logprobs is None else _tabulate_logprobs(text, deltas, offset)
        answer = "".join(delta.text for delta in deltas)
        return {"index": index, "text": answer, "logprobs": logprobs, "finish_reason": deltas[-1].finish_reason}


def _describe_token(text: TextModel, token: int, logprob: float) -> Document:
    spelling = text.tokenizer.spell(token)
    name = spelling.decode(errors="backslashreplace")
    return {"token": name, "logprob": max(logprob, _LEAST_LOGPROB), "bytes": list(spelling)}


def _tabulate_logprobs(text: TextModel, deltas: Sequence[Delta], offset: int) -> Document:
    table: Document = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
    for delta in deltas:
        chosen, *top = (_describe_token(text, *entry) for entry in delta.logprobs)
        table["tokens"].append(chosen["token"])
        table["token_logprobs"].append(chosen["logprob"])
        table["top_logprobs"].append({entry["token"]: entry["logprob"] for entry in [*top, chosen]})
        table["text_offset"].append(offset)
        offset += len(delta.text)
    return table
