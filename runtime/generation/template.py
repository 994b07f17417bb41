"""A folder's chat template, rendered in Jinja's sandbox with the names that Transformers offers to templates."""

from __future__ import annotations

import json
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn

from jinja2 import TemplateSyntaxError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from twinfer.runtime.errors import ModelError
from twinfer.runtime.generation import export_files as files
from twinfer.runtime.generation.errors import ParameterError

Messages = Sequence[Mapping[str, Any]]


class _GenerationTag(Extension):
    """Templates mark the assistant's text for training with this block, which changes nothing in a prompt."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _refuse(message: str) -> NoReturn:
    raise ParameterError(f"the chat template refuses these messages: {message}", "messages")


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Return plain JSON, where Jinja's own filter would escape it for HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


class ChatTemplate:
    def __init__(self, source: str, origin: str, special_tokens: Mapping[str, str]) -> None:
        sandbox = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols]
        )
        sandbox.filters["tojson"] = _to_json
        names = {"raise_exception": _refuse, "strftime_now": time.strftime, "tools": None, "documents": None}
        self._origin = origin
        try:
            self._template = sandbox.from_string(source, {**names, **special_tokens})
        except TemplateSyntaxError as error:
            raise ModelError(f"the chat template in {origin} is malformed at line {error.lineno}: {error}") from None

    @staticmethod
    def read(folder: Path, config: files.TokenizerConfig, special_tokens: Mapping[str, str]) -> ChatTemplate | None:
        """Return the template of the first file that has one."""
        if (source := files.read_text(folder, files.TEMPLATE)) is not None:
            return ChatTemplate(source, files.TEMPLATE, special_tokens)
        origin = files.TOKENIZER_CONFIG if config.chat_template else files.TEMPLATE_JSON
        found = config.chat_template or files.read_document(folder, origin, files.TokenizerConfig).chat_template
        if isinstance(found, list):
            found = next((named.template for named in found if named.name == "default"), None)
        return ChatTemplate(found, origin, special_tokens) if found else None

    def render(self, messages: Messages, variables: Mapping[str, Any]) -> str:
        """Return the prompt for the assistant's next message."""
        try:
            return self._template.render({"add_generation_prompt": True, **variables, "messages": messages})
        except ParameterError:
            raise
        except Exception as error:
            cause = f"{type(error).__name__}: {str(error)[:300]}"
            raise ParameterError(f"the chat template in {self._origin} failed: {cause}", "messages") from None
