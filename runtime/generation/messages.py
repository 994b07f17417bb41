"""What a generation's caller asks of the engine, and what it hears back. These cross to a worker."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

from twinfer.runtime.generation.decoding import DecoderSettings
from twinfer.runtime.generation.sampling import Sampling


@dataclass(frozen=True)
class TokenRequest:
    settings: DecoderSettings
    tokens: list[int]
    """They are the prompt's, and those of the answer so far if it is being taken up again."""
    prompt_length: int
    sampling: Sampling
    max_tokens: int
    end_tokens: frozenset[int]
    top_logprobs: int | None = None


class Poll(NamedTuple):
    """A poll waits until the engine has new tokens for a generation. The first one brings the request."""

    id: str
    request: TokenRequest | None = None


class Draw(NamedTuple):
    token: int
    logprobs: list[tuple[int, float]]
    """If they were asked for, these are the token and then the likeliest ones, before any penalty or temperature."""


class NewTokens(NamedTuple):
    draws: list[Draw]
    engine: str
    warning: str
    fallback_layers: int
    cached_tokens: int
    """This many of the prompt's tokens were found in the prefix cache."""


class DecodingTimes(NamedTuple):
    engine: str
    fallback_layers: int
    seconds: list[float]
    profiles: list[list[Any]]
