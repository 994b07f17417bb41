"""`twinfer diff`"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Exit, Option

from twinfer.service.cli import options, terminal
from twinfer.service.cli.terminal import plain, say
from twinfer.service.cli.workers import disposable_workers

if TYPE_CHECKING:
    from twinfer.runtime.diff import DeviceResult, DiffReport

_HEADERS = ["device", "time", "output", "result", "wrong", "max abs", "max rel", "max ULP"]
_ENDINGS = {"match": (0, "green"), "mismatch": (terminal.FAULT_FOUND, "red"), "error": (terminal.NO_RESULT, "yellow")}


def diff(
    xml: options.Xml,
    devices: Annotated[
        list[str] | None,
        Option("--device", "--devices", "-d", help="Repeat it, or use commas.", show_default="CPU,GPU"),
    ] = None,
    baseline: options.Baseline = "REF",
    inputs: options.Inputs = None,
    expected: options.Expected = None,
    shape: options.Shapes = None,
    seed: options.Seed = 0,
    rtol: options.Rtol = None,
    atol: options.Atol = None,
    save_inputs: Annotated[Path | None, Option(help="Write the inputs that were used to this .npz.")] = None,
    weights: options.Weights = None,
    timeout: options.Timeout = options.TIMEOUT,
    as_json: options.Json = False,
    html: options.Html = None,
    ray: options.Ray = None,
) -> None:
    """Compare devices with a baseline. Exits 1 on a mismatch, and 3 if a device gave no result."""
    from twinfer.runtime import diff as diffing
    from twinfer.runtime.npz import save
    from twinfer.service.cli.files import OpenModel

    with terminal.progress_bar("reading the model") as progress, disposable_workers(ray) as workers:
        model = OpenModel(xml, weights)
        request = replace(
            model.request(inputs, shape, seed, expected),
            devices=options.listed(devices) or ["CPU", "GPU"],
            baseline=baseline,
            tolerance=diffing.Tolerance.of(rtol, atol),
            timeout=timeout,
        )
        report = diffing.diff(model.files, request, workers, progress, model.signature)
    if save_inputs:
        save(save_inputs, report.inputs)
    if as_json:
        terminal.print_json(report.summary())
    else:
        _print(report)
    if html:
        from twinfer.service.console.snapshot import write_diff

        write_diff(html, xml.name, report)
    raise Exit(_ENDINGS[report.verdict][0])


def _print(report: DiffReport) -> None:
    if report.generated:
        say("generated " + ", ".join(f"{name} {list(report.inputs[name].shape)}" for name in report.generated))
    terminal.print_table(_HEADERS, (row for result in report.results for row in _rows(result)))
    for result in report.results:
        for line in _details(result):
            say(line)
    for warning in report.warnings:
        terminal.complain("warning", warning)
    say(f"{report.verdict} (baseline {report.baseline})", f"bold {_ENDINGS[report.verdict][1]}")


def _rows(result: DeviceResult) -> Iterator[list[object]]:
    device = [result.device + " (emulated)" * result.emulated, terminal.milliseconds(result.seconds)]
    if not result.comparisons:
        yield [*device, "", plain(result.status, "yellow") if result.error else "baseline" * (result.status == "ok")]
    for c in result.comparisons:
        errors = (
            [] if c.disagreement else [f"{c.max_abs_error:.3g}", f"{c.max_rel_error:.3g}", f"{c.max_ulp_error:.6g}"]
        )
        verdict = plain("match", "green") if c.match else plain("MISMATCH", "red")
        yield [*device, c.output, verdict, f"{c.mismatched}/{c.total}", *errors]
        device = ["", ""]


def _details(result: DeviceResult) -> Iterator[str]:
    if result.error:
        yield f"{result.device}: {result.error}"
    for c in result.comparisons:
        if c.disagreement:
            yield f"{result.device}: {c.output} has {c.disagreement}"
        for element in c.worst:
            yield f"{result.device}: {c.output}{list(element.index)} is {element.actual}, expected {element.expected}"
