"""The arguments that several subcommands share."""

from pathlib import Path
from typing import Annotated

from typer import Argument, BadParameter, Option


def _in_a_folder(file: Path | None) -> Path | None:
    """Refuse a file whose folder is missing now, and not after the work, which may be long."""
    if file and not file.parent.is_dir():
        raise BadParameter(f"there is no folder {file.parent}")
    return file


Xml = Annotated[Path, Argument(metavar="MODEL.xml", help="An OpenVINO IR.", exists=True, dir_okay=False)]
XmlOrFolder = Annotated[
    Path,
    Argument(
        metavar="MODEL.xml",
        help="An OpenVINO IR or an export folder; for diff and triage, also a .pt2 or an .onnx.",
        exists=True,
    ),
]
Weights = Annotated[Path | None, Option(help="The bin, if it is not beside the XML.", exists=True, dir_okay=False)]
Device = Annotated[str, Option("--device", "-d", help="A device id, such as CPU, GPU@f16 or OV:CPU.")]
Inputs = Annotated[
    list[str] | None,
    Option("--input", "-i", metavar="[NAME=]FILE", help="A .npy, or a .npz of named inputs. The rest are generated."),
]
Expected = Annotated[
    list[str] | None,
    Option("--expected", "-e", metavar="[NAME=]FILE", help="Outputs from elsewhere, to be the baseline."),
]
Shapes = Annotated[list[str] | None, Option("--shape", metavar="[NAME=]1,3,224,224", help="Of a generated input.")]
Seed = Annotated[int, Option(min=0, help="For generated inputs.")]
Steps = Annotated[
    int | None,
    Option(min=1, max=4096, help="Calls that share one state.", show_default="16 for a stateful model without inputs"),
]
Prompt = Annotated[str | None, Option(help="For a language model, text in place of tensors.")]
MaxTokens = Annotated[int | None, Option(min=1, help="The length of the answer to --prompt.", show_default="16")]
Repeat = Annotated[int, Option(min=1, help="Runs on the same inputs, to catch a flaky fault.")]
Sweep = Annotated[bool, Option("--sweep", help="Try many generated shapes and masks, until one fails.")]
Baseline = Annotated[
    str | None, Option(help="The device that the others are compared with.", show_default="REF, or the framework")
]
Rtol = Annotated[float | None, Option(min=0, help="With --atol, replaces the default tolerance.")]
Atol = Annotated[float | None, Option(min=0, help="With --rtol, replaces the default tolerance.")]
Timeout = Annotated[float, Option(min=0, help="Seconds that a device gets, compiling included.")]
PluginOptions = Annotated[
    list[str] | None,
    Option("--option", metavar="KEY=VALUE", help="A plugin option, for every OV: device under test. Repeat it."),
]
Environments = Annotated[
    list[str] | None,
    Option(
        "--environment",
        "--environments",
        metavar="NAME=PYTHON",
        help="Another Python with openvino in it, whose plugins are +NAME/OV:CPU and so on. Repeat it.",
    ),
]
Ray = Annotated[str | None, Option(metavar="HOST:PORT", help="Use the devices of this Ray cluster.")]
Json = Annotated[bool, Option("--json", help="Print JSON in place of a table.")]
Html = Annotated[
    Path | None,
    Option(help="Also write the console's views to this one file.", dir_okay=False, callback=_in_a_folder),
]

TIMEOUT = 600.0


def listed(values: list[str] | None) -> list[str]:
    """Return the items of an option that may be repeated, and may hold commas."""
    return [item.strip() for value in values or () for item in value.split(",")]


def parse_plugin_options(values: list[str] | None) -> dict[str, str]:
    parts = [text.partition("=") for text in values or ()]
    for key, equals, value in parts:
        if not key.strip() or not equals:
            raise BadParameter(f"{key + equals + value!r} is not KEY=VALUE", param_hint="--option")
    return {key.strip(): value.strip() for key, _, value in parts}
