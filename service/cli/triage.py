"""`twinfer triage`"""

from __future__ import annotations

from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Exit, Option

from twinfer.runtime.wording import count_of
from twinfer.service.cli import options, terminal
from twinfer.service.cli.answers import describe_token
from twinfer.service.cli.request_flags import RequestFlags, takes_request_flags
from twinfer.service.cli.terminal import say

if TYPE_CHECKING:
    from twinfer.runtime.triage import TriageResult

_PROOFS = {True: " (tried: the model then matches)", False: " (tried: the device is still wrong)", None: ""}


@takes_request_flags
def triage(
    flags: RequestFlags,
    device: options.Device,
    baseline: options.Baseline = None,
    output: Annotated[
        Path | None,
        Option("--output", "-o", help="A new folder for the reproducer.", show_default="repro, repro-2, ..."),
    ] = None,
    synthetic: Annotated[bool, Option("--synthetic", help="Make up the reproducer's weights and names.")] = False,
    budget: Annotated[float, Option(min=0, help="Seconds in all, after which the best so far is given.")] = 900.0,
    timeout: options.Timeout = 180.0,
    as_json: options.Json = False,
    html: options.Html = None,
) -> None:
    """Find the layers that a device gets wrong, and shrink them to a reproducer. Exits 1 if there are any."""
    from twinfer.service.cli.files import new_folder

    folder = new_folder(output, "repro")
    with flags.open([device], timeout, baseline) as work:
        result = work.model.triage(
            work.request,
            work.workers,
            folder,
            budget=budget,
            synthetic=synthetic,
            depth=bool(html),
            control=work.make_control(),
        )
    if as_json:
        terminal.print_json(asdict(result) | {"bundle": str(folder) if folder.exists() else None})
    else:
        _print(result, folder)
    if html:
        from twinfer.service.console.snapshot import write_triage

        write_triage(html, flags.xml, work.model.graph, result, folder)
    if result.faults or result.outlier in ("baseline", "expected"):
        raise Exit(terminal.FAULT_FOUND)
    raise Exit(0 if result.complete else terminal.NO_RESULT)


def _print(result: TriageResult, folder: Path) -> None:
    if token := result.wrong_token:
        say(f"The first wrong token is {describe_token(token)}.")
    if not result.faults:
        say(f"{result.finding}: {result.explanation}", "bold yellow" if result.outlier else "bold green")
    for fault in result.faults:
        layers = ", ".join(f"{name} ({op})" for name, op in zip(fault.layers, fault.ops, strict=True))
        bodies = "".join(f", in the body of {name}" for name in reversed(fault.inside))
        say(f"{fault.finding}: {layers or 'the whole model'}{bodies}", "bold red")
        say(f"  {fault.explanation}")
        if fault.converter:
            say(f"  The converter is that of {fault.converter}.")
        for source in dict.fromkeys(source for source in fault.sources if source and source not in layers):
            say(f"  Source: {source}")
        if fault.baseline:
            say(f"  {fault.baseline.sentence}")
        if fault.needs and fault.finding != "precision":
            say(f"  It shows only with {' and '.join(fault.needs)}.")
        if fault.reproducer:
            say(f"  Reproducer: {folder / fault.reproducer / 'repro.py'}, with report.md beside it")
    if (advice := result.precision) and advice.keep_in_f32:
        if advice.first_overflow:
            say(f"The first layer to overflow or make a NaN is {advice.first_overflow}.")
        say(f"Keep in f32: {', '.join(advice.keep_in_f32)}{_PROOFS[advice.mends]}")
    if result.workaround:
        say("Workaround (tried): " + " ".join(f"--option {key}={value}" for key, value in result.workaround.items()))
    for note in result.notes:
        terminal.complain("note", note)
    if result.varies and not result.flakiness:
        terminal.complain("note", "The device's outputs vary from run to run.")
    precision = f" in {result.computed_in}" if result.computed_in else ""
    say(f"{result.device}{precision}: {count_of(result.trials, 'trial')} in {result.seconds:.1f} s")
