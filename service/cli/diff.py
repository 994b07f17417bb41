"""`twinfer diff`"""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Exit, Option

from twinfer.runtime.wording import count_of
from twinfer.service.cli import options, terminal
from twinfer.service.cli.answers import print_answers
from twinfer.service.cli.request_flags import RequestFlags, takes_request_flags
from twinfer.service.cli.terminal import plain, say

if TYPE_CHECKING:
    from twinfer.runtime.diff import Comparison, DeviceResult, DiffReport

_HEADERS = ["device", "in", "time", "output", "result", "wrong", "error", "healthy", "cosine", "max abs", "max ULP"]
_ENDINGS = {"match": (0, "green"), "mismatch": (terminal.FAULT_FOUND, "red"), "error": (terminal.NO_RESULT, "yellow")}


@takes_request_flags
def diff(
    flags: RequestFlags,
    devices: Annotated[
        list[str] | None,
        Option("--device", "--devices", "-d", help="Repeat it, or use commas.", show_default="CPU,GPU"),
    ] = None,
    baseline: options.Baseline = None,
    save_inputs: Annotated[Path | None, Option(help="Write the inputs that were used to this .npz.")] = None,
    timeout: options.Timeout = options.TIMEOUT,
    as_json: options.Json = False,
    html: options.Html = None,
) -> None:
    """Compare devices with a baseline. Exits 1 on a mismatch, and 3 without a result to compare."""
    from twinfer.runtime.npz import save
    from twinfer.service.cli.files import name_step_inputs

    with flags.open(options.listed(devices) or ["CPU", "GPU"], timeout, baseline) as work:
        report = work.model.diff(work.request, work.workers, work.progress)
    if save_inputs:
        save(save_inputs, name_step_inputs(report))
    if as_json:
        terminal.print_json(report.summary())
    else:
        _print(report)
    if html:
        from twinfer.service.console.snapshot import write_diff

        write_diff(html, flags.xml, report)
    raise Exit(_ENDINGS[report.verdict][0])


def _print(report: DiffReport) -> None:
    if report.generated:
        say("generated " + ", ".join(f"{name} {list(report.inputs[name].shape)}" for name in report.generated))
    if report.swept:
        padding = report.swept[-1].padding if report.verdict != "match" else None
        ending = f"; the last has masks padded on the {padding}" if padding else ""
        say(f"the sweep tried {count_of(len(report.swept), 'set')} of inputs{ending}")
    if report.later_steps:
        shown = sorted({result.step for result in report.results if result.status == "ok"})
        say(f"{1 + len(report.later_steps)} steps, counted from 0; the table shows step {', '.join(map(str, shown))}")
    has_baseline = any(result.comparisons for result in report.results)
    terminal.print_table(_HEADERS, (row for result in report.results for row in _rows(result, has_baseline)))
    for result in report.results:
        for line in _details(result, bool(report.later_steps)):
            say(line)
    if report.prompt:
        print_answers(report)
    for warning in report.warnings:
        terminal.complain("warning", warning)
    say(f"{report.verdict} (baseline {report.baseline})", f"bold {_ENDINGS[report.verdict][1]}")


def _rows(result: DeviceResult, has_baseline: bool) -> Iterator[list[object]]:
    name = f"{result.device} (emulated)" if result.emulated else result.device
    device = [name, result.precision or "", terminal.milliseconds(result.seconds)]
    if result.status != "ok":
        yield [*device, "", plain(result.status, "yellow")]
    elif not result.comparisons:
        yield [*device, "", "baseline" if has_baseline else "not compared"]
    for c in result.comparisons:
        verdict = plain("match", "green") if c.match else plain("MISMATCH", "red")
        figures = (
            (c.relative_error, ".2g"),
            (c.healthy_error, ".2g"),
            (c.cosine, ".6f"),
            (c.max_abs_error, ".3g"),
            (c.max_ulp_error, ".6g"),
        )
        cells = ("" if figure is None else format(figure, form) for figure, form in figures)
        yield [*device, c.output, verdict, f"{c.mismatched}/{c.total}", *cells]
        device = ["", "", ""]


def _details(result: DeviceResult, has_steps: bool) -> Iterator[str]:
    if result.error:
        yield f"{result.device}: {result.error}"
    if has_steps and result.first_mismatch_step is not None:
        yield f"{result.device}: the outputs first differ at step {result.first_mismatch_step}"
    if result.variable:
        yield f"{result.device}: the first variable to differ is {result.variable.id}, at step {result.variable.step}"
    for c in result.comparisons:
        if c.disagreement:
            yield f"{result.device}: {c.output} has {c.disagreement}"
        if c.where:
            yield f"{result.device}: {c.output} is wrong: {c.where}"
        if c.top1_agreement is not None and (c.healthy_error or not c.match):
            yield f"{result.device}: {c.output} as scores: {', '.join(_score_figures(c))}"
        for element in c.worst:
            yield f"{result.device}: {c.output}{list(element.index)} is {element.actual}, expected {element.expected}"


def _score_figures(comparison: Comparison) -> Iterator[str]:
    yield f"top-1 agreement {comparison.top1_agreement:.0%}"
    if comparison.top5_agreement is not None:
        yield f"top-5 agreement {comparison.top5_agreement:.0%}"
    if comparison.kl_divergence is not None:
        yield f"KL {comparison.kl_divergence:.2g}"
