"""`twinfer convert`"""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from twinfer.service.cli.terminal import complain, say


def convert(
    program: Annotated[
        Path, Argument(metavar="PROGRAM.pt2", help="What torch.export.save wrote. Loading it can run code.")
    ],
    output: Annotated[Path, Option("--output", "-o", metavar="MODEL.xml", help="The bin is written beside it.")],
) -> None:
    """Convert a PyTorch program to IR."""
    from twinfer.runtime.pytorch.sources import require_torch

    require_torch()
    from twinfer.runtime.pytorch.programs import load_program, write_program

    for warning in write_program(load_program(program), output).warnings:
        complain("warning", warning)
    say(f"wrote {output}")
