"""An export folder's side of a model: it turns prompts, messages and texts into work for a device."""

from __future__ import annotations

import math
import secrets
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from twinfer.runtime.analysis.signature import Signature
from twinfer.runtime.errors import ModelError
from twinfer.runtime.generation import export_files as files
from twinfer.runtime.generation.answers import Generation, StopStrings
from twinfer.runtime.generation.decoding import DecoderSettings
from twinfer.runtime.generation.encoders import Pooling, TokenRow, read_pooling
from twinfer.runtime.generation.errors import ContextLengthError, ParameterError
from twinfer.runtime.generation.messages import TokenRequest
from twinfer.runtime.generation.ports import TextPorts, TextTask
from twinfer.runtime.generation.sampling import Sampling
from twinfer.runtime.generation.template import ChatTemplate, Messages
from twinfer.runtime.generation.tokenizer import Detokenizer, Tokenizer

_UNSTATED_CONTEXT = 2048
_NO_REAL_CONTEXT = 1e9
"""A tokenizer that knows no limit states one above this."""
_CHARACTERS_PER_TOKEN = 100
"""A text with more characters than this for each token of the context is refused before it is tokenized."""


class TextModel:
    """Any thread may use it. It holds neither the graph nor a device."""

    def __init__(self, folder: Path, signature: Signature, needs_whole_prompt: bool = False) -> None:
        """Read the files beside a model. Raise a ModelError that says why, if the model cannot take text."""
        self._folder = folder
        self.ports = TextPorts.of(signature)
        self.tokenizer = Tokenizer(folder)
        self._tokenizer_config = files.read_document(folder, files.TOKENIZER_CONFIG, files.TokenizerConfig)
        self._special_tokens = {
            **files.read_document(folder, files.SPECIAL_TOKENS, files.TokenizerConfig).list_special_tokens(),
            **self._tokenizer_config.list_special_tokens(),
        }
        config = files.read_document(folder, files.CONFIG, files.ModelConfig)
        self._defaults = files.read_document(folder, files.GENERATION_CONFIG, files.GenerationConfig)
        self.warnings = self._defaults.list_warnings()
        self.context = self._find_context(config.context or (config.text_config and config.text_config.context) or 0)
        self.decoding = DecoderSettings(self.ports, self.context, needs_whole_prompt)
        self._vocabulary_size = self.ports.vocabulary_size or self.tokenizer.size
        end = self._find_special("eos_token")
        self._end_tokens = frozenset(
            self._defaults.eos_token_id or config.eos_token_id or ([] if end is None else [end])
        )
        has_pad = config.pad_token_id is not None and config.pad_token_id >= 0
        self.pad_id = config.pad_token_id if has_pad else self._find_special("pad_token")
        try:
            Sampling(**self._defaults.list_sampling_defaults())
            self._check_ids(self._defaults.suppress_tokens, "suppress_tokens")
        except ParameterError as error:
            raise ModelError(f"in {files.GENERATION_CONFIG}, {error}") from None

    @cached_property
    def template(self) -> ChatTemplate | None:
        """Return the chat template, if there is one. It is read late, so that a broken one spoils only chats."""
        return ChatTemplate.read(self._folder, self._tokenizer_config, self._special_tokens)

    @cached_property
    def _own_pooling(self) -> Pooling | None:
        return read_pooling(self._folder) if self.ports.text_output is None else None

    def require(self, task: TextTask) -> None:
        if self.ports.task is not task:
            raise ParameterError(f"the model is for {self.ports.task}, not for {task}", "model")

    def choose_pooling(self, option: Pooling | None) -> Pooling | None:
        """Return how token vectors are pooled, or None if the graph does that itself."""
        if option and self.ports.token_output is None:
            raise ModelError("option 'pooling' is set, but the model has no output with a vector for each token")
        return option or self._own_pooling

    def encode(self, text: str | tuple[str, str] | list[int], parameter: str, is_rendered: bool = False) -> TokenRow:
        """Tokenize a text or a pair, or check given tokens. A rendered chat has its special tokens already."""
        if isinstance(text, list):
            row = TokenRow(text, [0] * len(text))
        else:
            size = len(text) if isinstance(text, str) else sum(map(len, text))
            if size > self.context * _CHARACTERS_PER_TOKEN:
                message = f"{parameter} has {size} characters, far beyond the model's context of {self.context} tokens"
                raise ContextLengthError(message, parameter)
            encoding = self.tokenizer.encode(text, add_special_tokens=not is_rendered)
            row = TokenRow(encoding.ids, encoding.type_ids)
        if not row.ids:
            raise ParameterError(f"{parameter} has no tokens", parameter)
        is_prompt = self.ports.task is TextTask.GENERATION
        if len(row.ids) > (self.context - 1 if is_prompt else self.context):
            message = f"{parameter} has {len(row.ids)} tokens, and the model's context is {self.context}"
            raise ContextLengthError(f"{message}, the answer included" if is_prompt else message, parameter)
        self._check_ids(row.ids, parameter)
        return row

    def encode_chat(self, messages: Messages, variables: Mapping[str, Any] | None = None) -> list[int]:
        if self.template is None:
            places = f"{files.TEMPLATE} or {files.TOKENIZER_CONFIG}"
            raise ParameterError(f"the model has no chat template in {places}; give it a plain prompt", "messages")
        return self.encode(self.template.render(messages, variables or {}), "messages", is_rendered=True).ids

    def start(
        self,
        prompt: Sequence[int],
        *,
        is_chat: bool,
        max_tokens: int | None = None,
        stop: str | Sequence[str] | None = None,
        top_logprobs: int | None = None,
        ignore_eos: bool = False,
        limit_name: str = "max_tokens",
        **sampling: Any,
    ) -> Generation:
        """Begin an answer. `sampling` holds fields of Sampling, where None stands for the folder's default.

        Errors call `max_tokens` by `limit_name`.
        """
        room = self.context - len(prompt)
        if max_tokens is not None and max_tokens < 1:
            raise ParameterError(f"{limit_name} is {max_tokens}, but must be at least 1", limit_name)
        if max_tokens is not None and max_tokens > room:
            message = f"the prompt's {len(prompt)} tokens leave {room} of the model's context of {self.context}"
            raise ContextLengthError(f"{limit_name} is {max_tokens}, but {message}", limit_name)
        stops = self._defaults.stop_strings if stop is None else [stop] if isinstance(stop, str) else stop
        if not all(stops):
            raise ParameterError("stop holds an empty string", "stop")
        request = TokenRequest(
            settings=self.decoding,
            tokens=list(prompt),
            prompt_length=len(prompt),
            sampling=self._complete_sampling(sampling),
            max_tokens=max_tokens or min(self._defaults.max_new_tokens or room, room),
            end_tokens=frozenset() if ignore_eos else self._end_tokens,
            top_logprobs=top_logprobs,
        )
        return Generation(request, StopStrings(stops), Detokenizer(self.tokenizer, () if is_chat else prompt))

    def _complete_sampling(self, asked: Mapping[str, Any]) -> Sampling:
        given = {name: value for name, value in asked.items() if value is not None}
        bias = given.get("logit_bias", {})
        self._check_ids(list(bias), "logit_bias")
        given["logit_bias"] = bias | dict.fromkeys(self._defaults.suppress_tokens, -math.inf)
        return Sampling(**{"seed": secrets.randbits(63), **self._defaults.list_sampling_defaults(), **given})

    def _check_ids(self, ids: Sequence[int], parameter: str) -> None:
        for token in ids:
            if not 0 <= token < self._vocabulary_size:
                message = f"{parameter} has token {token}, but the model's are from 0 to {self._vocabulary_size - 1}"
                raise ParameterError(message, parameter)

    def _find_special(self, name: str) -> int | None:
        return self.tokenizer.find_id(self._special_tokens[name]) if name in self._special_tokens else None

    def _find_context(self, positions: int) -> int:
        """Return the most tokens that a text may have. An encoder may reserve positions, which its tokenizer knows."""
        stated = [
            int(n) for n in (positions, self._tokenizer_config.model_max_length) if n and 0 < n < _NO_REAL_CONTEXT
        ]
        declared = [self.ports.find_bounds("attention_mask", 1).high]
        if self.ports.task is TextTask.GENERATION:
            stated = stated[:1]
        else:
            declared.append(self.ports.find_bounds("input_ids", 1).high)
        return min([*stated, *filter(None, declared)], default=_UNSTATED_CONTEXT)
