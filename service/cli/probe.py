"""`twinfer probe` and `twinfer probe-compare`"""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from rich.text import Text
from typer import Argument, Exit, Option

from twinfer.runtime.wording import count_of
from twinfer.service.cli import options, terminal
from twinfer.service.cli.terminal import plain, say
from twinfer.service.cli.workers import add_environments, disposable_workers

if TYPE_CHECKING:
    from twinfer.runtime.probe import ProbeReport

_MARKS = {
    "crash": ("!", "red"),
    "wrong": ("X", "red"),
    "unsupported": ("-", "yellow"),
    "undefined": ("?", "yellow"),
    "fallback": ("r", "yellow"),
    "pass": (".", "green"),
}
"""The worst outcome comes first."""
_COLUMNS = ("f32", "f16", "bf16", "f64", "i8", "i16", "i32", "i64", "u8", "u16", "u32", "u64", "boolean", "other")

Report = Annotated[Path, Argument(exists=True, help="A probe's folder, or its report.json.")]


def probe(
    device: Annotated[str, Argument(help="A device id, such as GPU or OV:CPU.")],
    ops: Annotated[list[str] | None, Option("--op", help="Only these ops. Repeat it, or use commas.")] = None,
    types: Annotated[list[str] | None, Option("--type", help="Only these element types, such as i64.")] = None,
    source: Annotated[
        str | None,
        Option(
            "--from",
            metavar="torch|onnx",
            help="Probe the converter that brings this framework's models to the device.",
        ),
    ] = None,
    random: Annotated[
        int | None, Option(min=0, help="How many random graphs.", show_default="100, or 0 with --op or --type")
    ] = None,
    seed: options.Seed = 0,
    every: Annotated[int, Option(min=1, help="Only every Nth case.")] = 1,
    budget: Annotated[float | None, Option(min=0, help="Stop after this many seconds.")] = None,
    output: Annotated[
        Path | None, Option("--output", "-o", help="A new folder for the results.", show_default="probe, probe-2, ...")
    ] = None,
    timeout: options.Timeout = 60.0,
    html: options.Html = None,
    ray: options.Ray = None,
    environments: options.Environments = None,
) -> None:
    """Run every op's samples, and random graphs, on a device. Exits 1 if any is wrong or crashes."""
    from twinfer.runtime import probe as probing
    from twinfer.runtime.conversion.probe import probe_converter
    from twinfer.runtime.devices.catalog import DeviceId
    from twinfer.runtime.frameworks import name_framework
    from twinfer.service.cli.files import new_folder

    folder = new_folder(output, "probe")
    graphs = random if random is not None else 0 if ops or types else 100
    selection = probing.Selection(options.listed(ops), options.listed(types), graphs, seed, every)
    add_environments(environments)
    with terminal.progress_bar("starting") as progress, disposable_workers(ray) as workers:
        seconds = math.inf if budget is None else budget
        limits: dict[str, Any] = {"budget": seconds, "timeout": timeout, "progress": progress}
        if source:
            report = probe_converter(name_framework(source), DeviceId.parse(device), selection, folder, **limits)
        else:
            report = probing.sharded_probe(device, selection, workers, folder, **limits)
    _print_grid(report)
    _print_false_alarms(report)
    _print_findings(report, folder)
    if not report.complete:
        terminal.complain("warning", "the budget was spent before every case had run")
    counts = ", ".join(f"{count} {outcome}" for outcome, count in report.counts().most_common())
    say(f"{report.device['id']}: {counts or 'no cases'}; {count_of(len(report.groups), 'fault')}; reports in {folder}")
    if html:
        from twinfer.service.console.snapshot import write_probe

        write_probe(html, report, folder)
    raise Exit(terminal.FAULT_FOUND if report.verdict == "mismatch" else 0 if report.cases else terminal.NO_RESULT)


def _print_false_alarms(report: ProbeReport) -> None:
    counts = Counter((case.op, case.reason) for case in report.cases if case.outcome == "undefined")
    if counts:
        say("Not faults, as the specification defines no one answer:", "bold yellow")
    for (op, reason), count in sorted(counts.items()):
        say(f"  {op}: {reason} ({count_of(count, 'case')})")


def _print_findings(report: ProbeReport, folder: Path) -> None:
    for place, group in enumerate(report.groups, 1):
        ops = " → ".join(group.fault.ops)
        say(f"{place}. {ops} of {group.type}: {group.harm}, {group.certainty}", "bold red")
        say(f"  {group.fault.explanation}")
        say(f"  {folder / (group.fault.reproducer or '')} ({count_of(len(group.cases), 'case')})")


def _print_grid(report: ProbeReport) -> None:
    grid: dict[str, dict[str, set[str]]] = defaultdict(lambda: defaultdict(set))
    for case in report.cases:
        grid[case.op][case.type if case.type in _COLUMNS else "other"].add(case.outcome)
    columns = [column for column in _COLUMNS if any(column in row for row in grid.values())]

    def mark(outcomes: set[str]) -> Text:
        return next((plain(*shown) for outcome, shown in _MARKS.items() if outcome in outcomes), plain(""))

    terminal.print_table(["op", *columns], ([op, *(mark(grid[op][c]) for c in columns)] for op in sorted(grid)))
    say("   ".join(f"{sign} {outcome}" for outcome, (sign, _) in reversed(_MARKS.items())))


def probe_compare(before: Report, after: Report) -> None:
    """Show the cases whose outcome differs between two probes. Exits 1 if any got worse."""
    from twinfer.runtime.probe.report import ProbeReport, changes, is_regression

    old, new = ProbeReport.read(before), ProbeReport.read(after)
    for label, report in (("before", old), ("after", new)):
        say(f"{label}: {report.device.get('id')}, {report.device.get('driver')}, {count_of(len(report.cases), 'case')}")
    if old.seed != new.seed:
        terminal.complain("warning", "the probes used different seeds, so their cases had different values")
    if changed := changes(old, new):
        rows = ((b.name, a.outcome, b.outcome, b.detail) for a, b in changed)
        terminal.print_table(["case", "before", "after", ""], rows)
    worse = sum(is_regression(*pair) for pair in changed)
    shared = len({case.name for case in old.cases} & {case.name for case in new.cases})
    say(f"of {count_of(shared, 'case')} in both, {len(changed)} changed and {worse} got worse")
    raise Exit(terminal.FAULT_FOUND if worse else 0 if shared else terminal.NO_RESULT)
