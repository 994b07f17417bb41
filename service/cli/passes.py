"""`twinfer passes`"""

from pathlib import Path
from typing import Annotated

from typer import BadParameter, Option

from twinfer.service.cli import options
from twinfer.service.cli.files import OpenModel
from twinfer.service.cli.terminal import print_table, say


def passes(
    xml: options.Xml,
    device: options.Device = "CPU",
    skip: Annotated[list[str] | None, Option(metavar="PASS", help="Leave this pass out.")] = None,
    dump_after: Annotated[str | None, Option(metavar="PASS", help="Write the graph after this pass.")] = None,
    output: Annotated[Path | None, Option("--output", "-o", metavar="OUT.xml", help="Where to write it.")] = None,
    weights: options.Weights = None,
) -> None:
    """List the graph passes that a device runs on a model, and write the graph after one of them as IR."""
    from twinfer.runtime.devices.catalog import DeviceId, find
    from twinfer.runtime.errors import InputError
    from twinfer.runtime.ir.writer import write_model
    from twinfer.runtime.passes.pipeline import check_pass_names, read_skipped_passes, trace_passes

    if (dump_after is None) != (output is None):
        raise BadParameter("--dump-after and --output go together")
    if output and (taken := [path for path in (output, output.with_suffix(".bin")) if path.exists()]):
        raise InputError(f"{taken[0]} is already there")
    device_id = DeviceId.parse(device)
    found = find(device_id)
    if found.capabilities is None:
        raise InputError(f"{device_id} compiles models by itself, and runs none of twinfer's passes")
    skipped = read_skipped_passes() | check_pass_names(options.listed(skip), "--skip")
    graph = OpenModel(xml, weights).graph
    graphs = dict(trace_passes(graph, found.capabilities, device_id.precision, skipped))
    print_table(["after", "layers"], [(name, len(each.nodes)) for name, each in {"(reading)": graph, **graphs}.items()])
    if dump_after and output:
        if dump_after not in graphs:
            raise InputError(f"no pass {dump_after!r} ran on {device_id}; these did: {', '.join(graphs) or 'none'}")
        write_model(graphs[dump_after], output)
        say(f"wrote {output}")
