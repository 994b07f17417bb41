"""`twinfer mend`"""

from __future__ import annotations

import math
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Exit, Option

from twinfer.service.cli import options, terminal
from twinfer.service.cli.terminal import say
from twinfer.service.cli.workers import add_environments, disposable_workers

if TYPE_CHECKING:
    from twinfer.runtime.mend import MendResult


def mend(
    xml: options.XmlOrFolder,
    device: options.Device,
    output: Annotated[Path, Option("--output", "-o", metavar="OUT.xml", help="The new IR. Its bin goes beside it.")],
    inputs: options.Inputs = None,
    expected: options.Expected = None,
    shape: options.Shapes = None,
    seed: options.Seed = 0,
    steps: options.Steps = None,
    prompt: options.Prompt = None,
    max_tokens: options.MaxTokens = None,
    repeat: options.Repeat = 1,
    sweep: options.Sweep = False,
    rtol: options.Rtol = None,
    atol: options.Atol = None,
    option: options.PluginOptions = None,
    budget: Annotated[float, Option(min=0, help="Seconds for the search, after which the best so far is used.")] = 900,
    weights: options.Weights = None,
    timeout: options.Timeout = options.TIMEOUT,
    as_json: options.Json = False,
    ray: options.Ray = None,
    environments: options.Environments = None,
) -> None:
    """Keep a few layers in f32, so that a model survives f16 or bf16. Exits 0 if the written model matches."""
    from twinfer.runtime import mend as mending
    from twinfer.runtime.diff import Tolerance
    from twinfer.runtime.diff.prompt import apply_prompt
    from twinfer.runtime.diff.report import json_safe
    from twinfer.runtime.triage import Control
    from twinfer.service.cli.files import OpenModel

    add_environments(environments)
    with terminal.progress_bar("reading the model") as progress, disposable_workers(ray) as workers:
        model = OpenModel(xml, weights)
        request = replace(
            model.request(inputs, shape, seed, expected, steps),
            devices=[device],
            tolerance=Tolerance.of(rtol, atol),
            timeout=timeout,
            repeat=repeat,
            sweep=sweep,
        ).with_plugin_options(options.parse_plugin_options(option))
        request = apply_prompt(request, prompt, max_tokens, Path(model.files.xml), model.signature)
        control = Control(lambda stage, trials: progress(f"{stage} (trial {trials})", 0, 0))
        result = mending.mend(model.files, request, workers, output, budget=budget, control=control)
    if as_json:
        terminal.print_json(json_safe(asdict(result)))
    else:
        _print(result)
    raise Exit(0 if result.output else terminal.NO_RESULT if result.outcome == "error" else terminal.FAULT_FOUND)


def _print(result: MendResult) -> None:
    say(f"{result.outcome}: {result.explanation}", "bold green" if result.output else "bold red")
    if result.keep_in_f32:
        say(f"Keep in f32: {', '.join(result.keep_in_f32)}")
    if result.error_before is not None:
        after = f", and {_spell_error(result.error_after)} after" if result.outcome == "mended" else ""
        say(f"Error: {_spell_error(result.error_before)}{' before' if after else ''}{after}")
    if result.workaround:
        say("Workaround (tried): " + " ".join(f"--option {key}={value}" for key, value in result.workaround.items()))
    elif result.outcome == "not_precision":
        say("`twinfer triage` finds the layers at fault.")
    for note in result.notes:
        terminal.complain("note", note)
    written = f"Wrote {result.output}" if result.output else "Wrote nothing"
    say(f"{written}. {result.device}: {result.trials} trials in {result.seconds:.1f} s")


def _spell_error(error: float | None) -> str:
    return "unknown" if error is None else "NaNs or infinities" if math.isinf(error) else f"{error:.2%}"
