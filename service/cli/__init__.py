"""The `twinfer` command. Each subcommand imports what it needs when it runs, so that `--help` is quick."""

import importlib.metadata
import sys
from typing import Annotated

import typer

from twinfer.runtime.errors import InputError, ModelError, TwinferError
from twinfer.service.cli import (
    bench,
    convert,
    devices,
    diff,
    generate,
    mend,
    node,
    passes,
    probe,
    quant_compare,
    run,
    serve,
    triage,
)
from twinfer.service.cli.terminal import BAD_REQUEST, NO_RESULT, complain

app = typer.Typer(no_args_is_help=True, pretty_exceptions_enable=False, add_completion=False)
for command in (
    serve.serve,
    node.node,
    devices.devices,
    convert.convert,
    run.run,
    generate.generate,
    diff.diff,
    triage.triage,
    mend.mend,
    quant_compare.quant_compare,
    probe.probe,
    probe.probe_compare,
    bench.bench,
    passes.passes,
):
    app.command()(command)


def _print_version(asked: bool) -> None:
    if asked:
        print(importlib.metadata.version("twinfer"))
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Serve OpenVINO IR models from generated CPU and GPU kernels, and see where devices disagree."""


def main(arguments: list[str] | None = None) -> None:
    try:
        app(arguments, prog_name="twinfer")
    except (TwinferError, OSError) as error:
        complain("error", str(error))
        sys.exit(BAD_REQUEST if isinstance(error, InputError | ModelError | OSError) else NO_RESULT)
