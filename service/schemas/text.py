"""The requests of OpenAI's API, and of Cohere's for reranking. A parameter is honoured, or refused by name."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, StrictInt, ValidationError, field_validator, model_validator

from twinfer.runtime.generation.errors import ParameterError
from twinfer.service import documents

MAX_CHOICES = 128
MAX_TEXTS = 2048

_TopCount = Annotated[int, Field(ge=0, le=20)]
_Stop = Annotated[str, Field(max_length=1000)]
_Texts = str | list[str] | list[StrictInt] | list[list[StrictInt]]
_SAMPLING = {
    *("temperature", "top_p", "top_k", "min_p", "seed", "logit_bias"),
    *("repetition_penalty", "frequency_penalty", "presence_penalty"),
}


class TextRequest(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True)
    neutral: ClassVar[Mapping[str, tuple[Any, ...]]] = {}
    """These parameters are not honoured. Each comes with the values at which it asks for nothing."""

    model: str
    device: str | None = None
    user: str | None = None
    """It changes nothing."""

    @classmethod
    def parse(cls, body: bytes | memoryview) -> Self:
        """Read a request, in which null stands for a parameter that is left out."""
        given = documents.check(documents.load(body), _AnyObject).model_extra or {}
        given = {key: value for key, value in given.items() if value is not None}
        for key in [key for key in given if key not in cls.model_fields]:
            if given.pop(key) not in (allowed := cls.neutral.get(key, ())):
                but = f", except as {documents.dump(allowed[0]).decode()}" if allowed else ""
                raise ParameterError(f"parameter {key[:80]!r} is not supported{but}", key[:80])
        try:
            return cls.model_validate(given)
        except ValidationError as error:
            problems = error.errors(include_input=False)
            raise ParameterError(documents.describe(problems), str(problems[0]["loc"][0])) from None


class _AnyObject(BaseModel):
    model_config = ConfigDict(extra="allow")


class StreamOptions(BaseModel):
    model_config = ConfigDict(extra="forbid")
    include_usage: bool | None = None
    include_obfuscation: Literal[False] | None = None


class GenerationRequest(TextRequest):
    max_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    seed: int | None = None
    repetition_penalty: float | None = None
    frequency_penalty: float | None = None
    presence_penalty: float | None = None
    logit_bias: dict[int, Annotated[float, Field(ge=-100, le=100)]] | None = None
    stop: _Stop | Annotated[list[_Stop], Field(max_length=16)] | None = None
    ignore_eos: bool = False
    n: int = Field(1, ge=1, le=MAX_CHOICES)
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()

    def list_settings(self, choice: int) -> dict[str, Any]:
        """Return what `TextModel.start` takes for one of a prompt's `n` answers, each of which has its own seed."""
        settings = self.model_dump(include={*_SAMPLING, "max_tokens", "stop", "ignore_eos"})
        return settings | {"seed": None if self.seed is None else self.seed + choice}


class TextPart(BaseModel):
    type: Literal["text"]
    text: str


class ChatMessage(BaseModel):
    """Any other keys, such as `name`, reach the chat template as they are."""

    model_config = ConfigDict(extra="allow")
    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[TextPart]

    @model_validator(mode="after")
    def _refuse_tools(self) -> Self:
        for key in ("tool_calls", "function_call", "audio"):
            if (self.model_extra or {}).get(key):
                raise ValueError(f"{key} is not supported")
        return self

    def flatten(self) -> dict[str, Any]:
        """Return the message as templates expect it, which know `developer` as `system`."""
        content = self.content if isinstance(self.content, str) else "\n".join(part.text for part in self.content)
        others = {key: value for key, value in (self.model_extra or {}).items() if value not in (None, [])}
        return {**others, "role": "system" if self.role == "developer" else self.role, "content": content}


class ChatRequest(GenerationRequest):
    neutral = {
        "tools": ([],),
        "functions": ([],),
        "tool_choice": ("none", "auto"),
        "parallel_tool_calls": (False, True),
        "response_format": ({"type": "text"},),
        "modalities": (["text"],),
        "store": (False,),
        "service_tier": ("auto", "default"),
    }

    messages: list[ChatMessage] = Field(min_length=1)
    max_completion_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: _TopCount = 0
    chat_template_kwargs: dict[str, Any] = {}
    """The template sees these variables too, such as `enable_thinking`."""


class CompletionRequest(GenerationRequest):
    neutral = {"echo": (False,), "best_of": (1,), "suffix": ("",)}

    prompt: _Texts
    logprobs: _TopCount | None = None

    @field_validator("logprobs", mode="before")
    @classmethod
    def _read_false_as_absent(cls, value: Any) -> Any:
        return None if value is False else value


class EmbeddingsRequest(TextRequest):
    input: _Texts
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = None
    """It must be the model's own number."""


class RerankDocument(BaseModel):
    model_config = ConfigDict(extra="forbid")
    text: str


class RerankRequest(TextRequest):
    query: str
    documents: list[str | RerankDocument] = Field(min_length=1, max_length=MAX_TEXTS)
    top_n: int | None = Field(None, ge=1)
    return_documents: bool = False


class TextError(BaseModel):
    message: str
    type: str
    param: str | None
    code: str | None


class TextProblem(BaseModel):
    error: TextError


def list_texts(given: _Texts, parameter: str, most: int) -> list[str | list[int]]:
    """Return the texts of a parameter that holds one or several, each as a string or as tokens."""
    texts: list[Any] = [given] if isinstance(given, str) or not given or isinstance(given[0], int) else list(given)
    if len(texts) > most:
        raise ParameterError(f"{parameter} has {len(texts)} texts, above the limit of {most}", parameter)
    return texts
