"""`twinfer mend`"""

from __future__ import annotations

import math
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Exit, Option

from twinfer.runtime.wording import count_of
from twinfer.service.cli import options, terminal
from twinfer.service.cli.request_flags import RequestFlags, takes_request_flags
from twinfer.service.cli.terminal import say

if TYPE_CHECKING:
    from twinfer.runtime.mend import MendResult


@takes_request_flags
def mend(
    flags: RequestFlags,
    device: options.Device,
    output: Annotated[Path, Option("--output", "-o", metavar="OUT.xml", help="The new IR. Its bin goes beside it.")],
    budget: Annotated[float, Option(min=0, help="Seconds for the search, after which the best so far is used.")] = 900,
    timeout: options.Timeout = options.TIMEOUT,
    as_json: options.Json = False,
    html: options.Html = None,
) -> None:
    """Keep a few layers in f32, so that a model survives f16 or bf16. Exits 0 if the written model matches."""
    from twinfer.runtime import mend as mending
    from twinfer.runtime.diff.report import json_safe

    with flags.open([device], timeout) as work:
        control = work.make_control()
        result = mending.mend(work.model.files, work.request, work.workers, output, budget=budget, control=control)
    if as_json:
        terminal.print_json(json_safe(asdict(result)))
    else:
        _print(result)
    if html:
        from twinfer.service.console.snapshot import write_mend

        write_mend(html, flags.xml, result)
    raise Exit(0 if result.output else terminal.NO_RESULT if result.outcome == "error" else terminal.FAULT_FOUND)


def _print(result: MendResult) -> None:
    say(f"{result.outcome}: {result.explanation}", "bold green" if result.output else "bold red")
    if result.keep_in_f32:
        say(f"Keep in f32: {', '.join(result.keep_in_f32)}")
    if result.error_before is not None:
        after = f", and {_spell_error(result.error_after)} after" if result.outcome == "mended" else ""
        say(f"Error: {_spell_error(result.error_before)}{' before' if after else ''}{after}")
    if result.workaround:
        say("Workaround (tried): " + " ".join(f"--option {key}={value}" for key, value in result.workaround.items()))
    elif result.outcome == "not_precision":
        say("`twinfer triage` finds the layers at fault.")
    for note in result.notes:
        terminal.complain("note", note)
    written = f"Wrote {result.output}" if result.output else "Wrote nothing"
    say(f"{written}. {result.device}: {count_of(result.trials, 'trial')} in {result.seconds:.1f} s")


def _spell_error(error: float | None) -> str:
    return "unknown" if error is None else "NaNs or infinities" if math.isinf(error) else f"{error:.2%}"
