"""`twinfer convert`"""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from twinfer.service.cli.terminal import complain, say


def convert(
    program: Annotated[
        Path,
        Argument(metavar="PROGRAM.pt2", help="What torch.export.save wrote, whose loading can run code; or an .onnx."),
    ],
    output: Annotated[Path, Option("--output", "-o", metavar="MODEL.xml", help="The bin is written beside it.")],
) -> None:
    """Convert a PyTorch program to IR, or an ONNX model through OpenVINO's converter."""
    if program.suffix.lower() == ".onnx":
        from twinfer.service.cli.source_files import convert_onnx

        convert_onnx(program, output)
        say(f"wrote {output}")
        return
    from twinfer.runtime.pytorch.sources import require_torch

    require_torch()
    from twinfer.runtime.pytorch.programs import load_program, write_program

    for warning in write_program(load_program(program), output).warnings:
        complain("warning", warning)
    say(f"wrote {output}")
