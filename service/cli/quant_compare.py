"""`twinfer quant-compare`"""

from __future__ import annotations

from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from twinfer.runtime.wording import count_of
from twinfer.service.cli import options, terminal
from twinfer.service.cli.terminal import say

if TYPE_CHECKING:
    from twinfer.runtime.quantisation import QuantisationReport, QuantiserError

_GENERATED = "some inputs were generated, and ranges that were calibrated on real data may not suit them; give -i"


def quant_compare(
    original: Annotated[Path, Argument(metavar="FLOAT.xml", help="The original, or its export folder.", exists=True)],
    quantised: Annotated[
        Path, Argument(metavar="QUANTISED.xml", help="Its quantised or compressed form.", exists=True)
    ],
    inputs: options.Inputs = None,
    shape: options.Shapes = None,
    seed: options.Seed = 0,
    top: Annotated[int, Option(min=1, help="Rows in each table. The JSON has all.")] = 10,
    as_json: options.Json = False,
) -> None:
    """Compare a quantised model with its float original, layer by layer, to show where accuracy was lost."""
    from twinfer.runtime.diff.report import json_safe
    from twinfer.runtime.quantisation import compare_quantised
    from twinfer.service.cli.files import OpenModel

    with terminal.progress_bar("reading the models") as progress:
        first, second = OpenModel(original, None), OpenModel(quantised, None)
        report = compare_quantised(first.graph, second.graph, first.inputs(inputs, shape, seed), progress)
    if report.quantisers and len(first.request(inputs, shape, seed).inputs) < len(first.graph.inputs):
        report.warnings.append(_GENERATED)
    if as_json:
        terminal.print_json(json_safe(asdict(report)))
    else:
        _print(report, top)


def _print(report: QuantisationReport, top: int) -> None:
    for output in report.outputs:
        figures = (
            ("error", output.relative_error, ".2%"),
            ("cosine", output.cosine, ".6f"),
            ("top-1 agreement", output.top1_agreement, ".0%"),
            ("top-5 agreement", output.top5_agreement, ".0%"),
            ("KL", output.kl_divergence, ".2g"),
        )
        texts = [f"{label} {figure:{form}}" for label, figure, form in figures if figure is not None]
        say(f"{output.output}: {', '.join(texts) or f'{output.differing} of {output.total} differ'}", "bold")
    _print_tables(report, top)
    if (worst := next(iter(report.layers), None)) and worst.source:
        origin = "the weights from" if worst.cause == "weights" else "the quantiser"
        say(f"The worst layer's own error is {worst.own_error:.2%}, mostly from {origin} {worst.source}.", "bold")
    say(f"{count_of(len(report.layers), 'layer')} and {count_of(len(report.quantisers), 'quantiser')} were measured.")
    for side, names in (("float", report.unpaired.original), ("quantised", report.unpaired.quantised)):
        if names:
            more = f", and {len(names) - top} more" if len(names) > top else ""
            say(f"Not paired, in the {side} model: {', '.join(names[:top])}{more}", "yellow")
    for warning in report.warnings:
        terminal.complain("warning", warning)


def _print_tables(report: QuantisationReport, top: int) -> None:
    """Print the worst layers, and the quantisers that are the worst or that those layers refer to by rank."""
    ranks = {row.layer: rank for rank, row in enumerate(report.quantisers, 1)}
    rows = []
    for row in report.layers[:top]:
        cause = f"quantiser {ranks[row.source]}" if row.source in ranks else row.cause or ""
        rows.append([row.layer, row.op, f"{row.own_error:.2%}", f"{row.accumulated_error:.2%}", cause])
    terminal.print_table(["layer", "op", "own error", "accumulated", "mostly from"], rows)
    sources = {row.source for row in report.layers[:top]}
    if shown := [(n, row) for n, row in enumerate(report.quantisers, 1) if n <= top or row.layer in sources]:
        say("")
        headers = ["", "quantiser", "own error", "clipped", "range", "values seen"]
        terminal.print_table(headers, ([rank, *_list_cells(row)] for rank, row in shown))


def _list_cells(row: QuantiserError) -> list[str]:
    spans = ["" if span is None else f"{span[0]:.3g} to {span[1]:.3g}" for span in (row.range, row.seen)]
    return [row.layer, f"{row.own_error:.2%}", "" if row.clipped is None else f"{row.clipped:.2%}", *spans]
