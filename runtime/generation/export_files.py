"""The small files that an exporter leaves beside a language model."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated, Any, TypeVar

from pydantic import AliasChoices, BaseModel, BeforeValidator, ConfigDict, Field, PositiveInt, ValidationError

from twinfer.runtime.adaptation.source import is_machine_fault, stamp_files
from twinfer.runtime.errors import FilesUnavailableError, ModelError

TOKENIZER, TOKENIZER_CONFIG, SPECIAL_TOKENS = "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"
TEMPLATE, TEMPLATE_JSON = "chat_template.jinja", "chat_template.json"
CONFIG, GENERATION_CONFIG, POOLING = "config.json", "generation_config.json", "1_Pooling/config.json"
MODULES = "modules.json"
_ALL = (
    TOKENIZER,
    TOKENIZER_CONFIG,
    SPECIAL_TOKENS,
    TEMPLATE,
    TEMPLATE_JSON,
    CONFIG,
    GENERATION_CONFIG,
    POOLING,
    MODULES,
)

_CONTEXT_KEYS = ("max_position_embeddings", "n_positions", "max_seq_len", "max_sequence_length", "seq_length")
_NEUTRAL = {
    "num_beams": 1,
    "typical_p": 1,
    "no_repeat_ngram_size": 0,
    "min_length": 0,
    "min_new_tokens": 0,
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
    "penalty_alpha": 0,
    "bad_words_ids": [],
    "sequence_bias": [],
    "begin_suppress_tokens": [],
    "forced_bos_token_id": None,
    "forced_eos_token_id": None,
}
"""These settings of Transformers change a text and are not honoured. Each comes with the value that does nothing."""

Document = TypeVar("Document", bound=BaseModel)


def _as_list(value: Any) -> Any:
    return value if isinstance(value, list) else [] if value is None else [value]


_Tokens = Annotated[list[int], BeforeValidator(_as_list)]


class ModelConfig(BaseModel):
    context: int | None = Field(None, validation_alias=AliasChoices(*_CONTEXT_KEYS))
    eos_token_id: _Tokens = []
    pad_token_id: int | None = None
    text_config: ModelConfig | None = None


class GenerationConfig(BaseModel):
    model_config = ConfigDict(extra="allow")

    eos_token_id: _Tokens = []
    suppress_tokens: _Tokens = []
    stop_strings: Annotated[list[str], BeforeValidator(_as_list)] = []
    max_new_tokens: PositiveInt | None = None
    do_sample: bool | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None

    def list_sampling_defaults(self) -> dict[str, Any]:
        given = self.model_dump(include={"temperature", "top_p", "top_k", "min_p", "repetition_penalty"})
        defaults = {name: value for name, value in given.items() if value is not None}
        return defaults | {"temperature": 0.0} if self.do_sample is False else defaults

    def list_warnings(self) -> list[str]:
        extra = self.model_extra or {}
        ignored = [key for key, neutral in _NEUTRAL.items() if extra.get(key) not in (None, neutral)]
        return [f"{key!r} in {GENERATION_CONFIG} is not honoured" for key in ignored]


class NamedTemplate(BaseModel):
    name: str
    template: str


class TokenizerConfig(BaseModel):
    model_config = ConfigDict(extra="allow")

    model_max_length: float | None = None
    chat_template: str | list[NamedTemplate] | None = None

    def list_special_tokens(self) -> dict[str, str]:
        """Return the text of `bos_token` and its kin. A file holds each as a string, or as an object."""
        tokens = {key: value for key, value in (self.model_extra or {}).items() if key.endswith("_token")}
        texts = {key: value.get("content") if isinstance(value, dict) else value for key, value in tokens.items()}
        return {key: text for key, text in texts.items() if isinstance(text, str)}


def stamp_folder(folder: Path) -> str:
    """Return a text that differs once any of the files has been added, removed or written to."""
    return stamp_files(path for name in _ALL if (path := folder / name).exists())


def read_text(folder: Path, name: str) -> str | None:
    """Return a file's text, or None if there is no such file."""
    try:
        return (folder / name).read_text("utf-8-sig")
    except UnicodeDecodeError as error:
        raise ModelError(f"{name} is not UTF-8 (at byte {error.start}); save it as UTF-8") from None
    except FileNotFoundError:
        if (folder / name).is_symlink():
            raise ModelError(f"{name} is a link to nothing") from None
        return None
    except OSError as error:
        kind = FilesUnavailableError if is_machine_fault(error) else ModelError
        raise kind(f"{name} cannot be read: {error.strerror}") from None


def read_document(folder: Path, name: str, schema: type[Document]) -> Document:
    """Return a JSON file's contents, or the schema's defaults if there is no such file."""
    text = read_text(folder, name)
    try:
        return schema() if text is None else schema.model_validate_json(text)
    except ValidationError as error:
        first = error.errors()[0]
        raise ModelError(f"{name} is malformed: {': '.join([*map(str, first['loc'][:1]), first['msg']])}") from None
