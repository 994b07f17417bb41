"""The flags that say what to run, which `diff`, `triage` and `mend` share, and the request that they make."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple

from twinfer.service.cli import options, terminal
from twinfer.service.cli.workers import add_environments, disposable_workers

if TYPE_CHECKING:
    from twinfer.runtime.devices.base import Progress
    from twinfer.runtime.diff import DiffRequest
    from twinfer.runtime.triage import Control
    from twinfer.runtime.workers import DisposableWorkers
    from twinfer.service.cli.files import OpenModel


class OpenRequest(NamedTuple):
    model: OpenModel
    request: DiffRequest
    workers: DisposableWorkers
    progress: Progress

    def make_control(self) -> Control:
        """Return a control that shows each stage of a search on the progress bar."""
        from twinfer.runtime.triage import Control

        return Control(lambda stage, trials: self.progress(f"{stage} (trial {trials})", 0, 0))


@dataclass(frozen=True)
class RequestFlags:
    xml: options.XmlOrFolder
    inputs: options.Inputs = None
    expected: options.Expected = None
    shape: options.Shapes = None
    seed: options.Seed = 0
    steps: options.Steps = None
    prompt: options.Prompt = None
    max_tokens: options.MaxTokens = None
    repeat: options.Repeat = 1
    sweep: options.Sweep = False
    rtol: options.Rtol = None
    atol: options.Atol = None
    option: options.PluginOptions = None
    weights: options.Weights = None
    ray: options.Ray = None
    environments: options.Environments = None

    @contextlib.contextmanager
    def open(self, devices: Sequence[str], timeout: float, baseline: str | None = None) -> Iterator[OpenRequest]:
        """Read the model and make the request. The workers and the progress bar last as long as the context."""
        from twinfer.runtime.diff import Tolerance
        from twinfer.runtime.diff.prompt import apply_prompt
        from twinfer.service.cli.source_files import open_any_model

        add_environments(self.environments)
        with (
            terminal.progress_bar("reading the model") as progress,
            disposable_workers(self.ray) as workers,
            open_any_model(self.xml, self.weights, timeout) as model,
        ):
            request = replace(
                model.request(self.inputs, self.shape, self.seed, self.expected, self.steps),
                devices=devices,
                baseline=baseline or model.baseline,
                tolerance=Tolerance.of(self.rtol, self.atol),
                timeout=timeout,
                repeat=self.repeat,
                sweep=self.sweep,
            ).with_plugin_options(options.parse_plugin_options(self.option))
            request = apply_prompt(request, self.prompt, self.max_tokens, model.path.absolute(), model.signature)
            yield OpenRequest(model, request, workers, progress)


def takes_request_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Show Typer the fields of RequestFlags in place of a command's first parameter, which then gets them as one."""
    shared = inspect.signature(RequestFlags, eval_str=True).parameters
    _, *own = inspect.signature(command, eval_str=True).parameters.values()
    parameters = [each.replace(kind=inspect.Parameter.KEYWORD_ONLY) for each in (*own, *shared.values())]

    @functools.wraps(command)
    def run(**given: Any) -> None:
        command(RequestFlags(**{name: given.pop(name) for name in shared}), **given)

    vars(run)["__signature__"] = inspect.Signature(parameters)
    run.__annotations__ = {each.name: each.annotation for each in parameters}
    return run
