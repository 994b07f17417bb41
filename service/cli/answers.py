"""Prints what each device says to a prompt."""

from __future__ import annotations

from typing import TYPE_CHECKING

from twinfer.runtime.wording import count_of
from twinfer.service.cli import terminal
from twinfer.service.cli.terminal import plain, say

if TYPE_CHECKING:
    from twinfer.runtime.diff.report import Answer, DiffReport, TokenAgreement

_HEADERS = ["device", "token", "baseline's", "device's", "outcome", "margin", "logits", "error", "KL"]
_COLOURS = {"same": "", "near_tie": "yellow", "wrong": "red"}
_MOST_ROWS = 8


def print_answers(report: DiffReport) -> None:
    """Print each device's own text, and then the first few tokens at which it chooses another than the baseline."""
    answers = {result.device: result.answer for result in report.results if result.answer}
    for device, answer in answers.items():
        say(f"{device} says: {'nothing' if answer.text is None else repr(answer.text)}")
    rows = [row for device, answer in answers.items() for row in _list_rows(device, answer)]
    if rows:
        terminal.print_table(_HEADERS, rows)
    for device, answer in answers.items():
        if answer.tokens:
            say(f"{device}: {_count_tokens(answer)}")
        if answer.first_wrong_token is not None:
            say(f"{device}: the first wrong token is {describe_token(answer.tokens[answer.first_wrong_token])}", "red")


def describe_token(token: TokenAgreement) -> str:
    return f"number {token.position}: {token.actual!r} in place of {token.expected!r}"


def _count_tokens(answer: Answer) -> str:
    same, ties, wrong = (sum(token.outcome == outcome for token in answer.tokens) for outcome in _COLOURS)
    return f"of {count_of(len(answer.tokens), 'token')}, {same} the same, {ties} a near tie and {wrong} wrong"


def _list_rows(device: str, answer: Answer) -> list[list[object]]:
    def spell(figure: float | None) -> str:
        return "" if figure is None else f"{figure:.2g}"

    return [
        [
            device,
            token.position,
            repr(token.expected),
            repr(token.actual),
            plain(token.outcome.replace("_", " "), _COLOURS[token.outcome]),
            spell(token.margin),
            "match" if token.match else "MISMATCH",
            spell(token.relative_error),
            spell(token.kl_divergence),
        ]
        for token in [token for token in answer.tokens if token.outcome != "same"][:_MOST_ROWS]
    ]
