"""Writes docs/ops.md from the op registry. Run it with `make docs`."""

from pathlib import Path

from twinfer.runtime.choices import list_choices
from twinfer.runtime.op import Op
from twinfer.runtime.ops.registry import definitions

PAGE = Path(__file__).with_name("ops.md")
INTRODUCTION = """\
# Supported ops

Generated from the op registry by `make docs`. Result is part of the file format, so it has no row.

| on CPU and GPU | meaning |
|---|---|
| kernels | The device's own kernels compute it. |
| steered | The same, with the host deciding what runs next or reading back a size. |
| fallback | The NumPy reference computes it, and the reply counts it in `fallback_layers`. |

Any layer that takes or gives strings is a fallback. Where the specification is silent, the last column says what
all three devices do.

| type | versions | on CPU and GPU | our choices |
|---|---|---|---|
"""


def route(definition: type[Op]) -> str:
    if definition.type_name in ("Parameter", "Constant"):
        return "–"
    return "kernels" if definition.lower else "steered" if definition.drive else "fallback"


def choices(definition: type[Op]) -> str:
    return " ".join(choice.text for choice in list_choices(definition.choices)).replace("|", "\\|")


def page() -> str:
    rows = ((d.type_name, ", ".join(map(str, d.versions)), route(d), choices(d)) for d in definitions())
    return INTRODUCTION + "".join(f"| {' | '.join(row)} |\n" for row in rows)


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
