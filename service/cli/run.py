"""`twinfer run`"""

from pathlib import Path
from typing import Annotated

from typer import Option

from twinfer.runtime.wording import count_of
from twinfer.service.cli import options
from twinfer.service.cli.terminal import complain, print_json, print_table, progress_bar, say
from twinfer.service.cli.workers import add_environments

_SHOWN = 6


def run(
    xml: options.Xml,
    device: options.Device = "CPU",
    inputs: options.Inputs = None,
    output: Annotated[Path | None, Option("--output", "-o", help="Write the outputs to this .npz.")] = None,
    shape: options.Shapes = None,
    seed: options.Seed = 0,
    weights: options.Weights = None,
    timeout: options.Timeout = options.TIMEOUT,
    as_json: options.Json = False,
    environments: options.Environments = None,
) -> None:
    """Run a model once on one device."""
    from twinfer.runtime.diff.compare import plain_value
    from twinfer.runtime.diff.report import json_safe
    from twinfer.runtime.npz import save
    from twinfer.runtime.workers import ServingWorkers
    from twinfer.service.cli.files import OpenModel

    add_environments(environments)
    with progress_bar("reading the model") as progress, ServingWorkers() as workers:
        model = OpenModel(xml, weights)
        result = workers.run(device, model.files, model.inputs(inputs, shape, seed), timeout, progress)
    pairs = list(zip(model.signature.outputs, result.outputs, strict=True))
    if output:
        save(output, {spec.name: array for spec, array in pairs})
    if as_json:
        tensors = [
            {"name": spec.name, "type": str(spec.dtype), "shape": array.shape, "data": [*map(plain_value, array.flat)]}
            for spec, array in pairs
        ]
        print_json(json_safe({"device": result.device, "fallback_layers": result.fallback_layers, "outputs": tensors}))
        return
    rows = (
        (
            spec.name,
            spec.dtype,
            list(array.shape),
            " ".join(map(str, array.flat[:_SHOWN])) + " ..." * (array.size > _SHOWN),
        )
        for spec, array in pairs
    )
    print_table(["output", "type", "shape", "values"], rows)
    say(f"computed by {result.device}")
    if result.fallback_layers:
        complain("warning", f"the reference computed {count_of(result.fallback_layers, 'layer')} in the device's place")
