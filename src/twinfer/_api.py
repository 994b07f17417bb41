"""The functions that `twinfer` exports."""

from __future__ import annotations

import math
import os
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from twinfer.runtime.analysis.signature import Signature
from twinfer.runtime.devices import catalog
from twinfer.runtime.devices.base import DeviceInfo, Executable, Outcome, State
from twinfer.runtime.devices.context_pool import ContextPool
from twinfer.runtime.devices.fair_semaphore import FairSemaphore
from twinfer.runtime.errors import ModelError
from twinfer.runtime.generation.answers import Generation
from twinfer.runtime.generation.engine import Engine
from twinfer.runtime.generation.messages import NewTokens, Poll
from twinfer.runtime.generation.ports import TextTask, needs_whole_prompt
from twinfer.runtime.graph import Graph
from twinfer.runtime.pytorch.sources import require_torch
from twinfer.runtime.workers import LocalTransport, ModelFiles, list_devices

if TYPE_CHECKING:
    from twinfer.runtime.generation.text_model import TextModel

PathLike = str | os.PathLike[str]


class Model:
    """A model on a device in this process, made by `load`. Calls from several threads run side by side."""

    def __init__(self, graph: Graph, device: str) -> None:
        wanted = catalog.DeviceId.parse(device)
        self._signature = Signature.of(graph)
        self.device = catalog.find(wanted).info
        self._contexts = ContextPool(self.device, catalog.find(wanted).compile(graph, wanted.precision))
        self._streams = FairSemaphore(self._contexts.most_streams)
        self._engine = Engine(partial(_use_context, self._contexts, self._streams))
        self.inputs, self.outputs = self._signature.inputs, self._signature.outputs
        self._folder: Path | None = None
        self._needs_whole_prompt = needs_whole_prompt(graph)
        self.fallback_layers = 0
        """In the last call, the reference computed this many layers in the device's place."""

    def __call__(self, inputs: Mapping[str, Any], state: State | None = None) -> dict[str, np.ndarray]:
        """Return the outputs by name. Pass one dict as `state` to successive calls of a model that has variables."""
        arrays = self._signature.arrange(self._signature.convert_inputs(inputs.items()))
        outcome: Outcome = _use_context(self._contexts, self._streams, lambda context: context.run(arrays, state))
        self.fallback_layers = outcome.fallback_layers
        return {spec.name: array for spec, array in zip(self.outputs, outcome.outputs, strict=True)}

    def generate(
        self,
        prompt: str | Sequence[Mapping[str, Any]],
        *,
        max_tokens: int | None = None,
        temperature: float | None = None,
        top_p: float | None = None,
        top_k: int | None = None,
        seed: int | None = None,
        stop: str | Sequence[str] | None = None,
    ) -> Iterator[str]:
        """Yield a language model's answer in pieces. A string is continued, and a list of messages is a chat.

        The tokenizer, the chat template and the defaults are those in the folder of the model's XML.
        """
        text = self._text
        text.require(TextTask.GENERATION)
        tokens = text.encode(prompt, "prompt").ids if isinstance(prompt, str) else text.encode_chat(prompt)
        sampling: dict[str, Any] = {"temperature": temperature, "top_p": top_p, "top_k": top_k, "seed": seed}
        answer = text.start(tokens, is_chat=not isinstance(prompt, str), max_tokens=max_tokens, stop=stop, **sampling)
        return self._stream(answer)

    def _stream(self, answer: Generation) -> Iterator[str]:
        def ask(poll: Poll) -> NewTokens:
            new = self._engine.poll(poll)
            self.fallback_layers = new.fallback_layers
            if new.warning and poll.request:
                warnings.warn(new.warning, stacklevel=4)
            return new

        try:
            yield from answer.stream(ask)
        finally:
            self._engine.end(answer.id)

    @cached_property
    def _text(self) -> TextModel:
        from twinfer.runtime.generation.text_model import TextModel

        if self._folder is None:
            raise ModelError("the model was not loaded from a file, so it has no tokenizer")
        text = TextModel(self._folder, self._signature, self._needs_whole_prompt)
        for warning in text.warnings:
            warnings.warn(warning, stacklevel=4)
        return text


def _use_context(
    contexts: ContextPool, streams: FairSemaphore, work: Callable[[Executable], Any], deadline: float = math.inf
) -> Any:
    with streams:
        context = contexts.take(1)
        try:
            return work(context)
        finally:
            contexts.give_back(context, 1)


def load(xml: PathLike, device: str = "CPU", *, weights: PathLike | None = None) -> Model:
    """Read an IR and compile it. The bin is looked for beside the XML."""
    model = Model(_read(ModelFiles(xml, weights)), device)
    model._folder = Path(xml).absolute().parent
    return model


def _read(files: ModelFiles) -> Graph:
    graph = files.read()
    for warning in graph.warnings:
        warnings.warn(warning, stacklevel=3)
    return graph


def convert(module: Any, example_inputs: Any, xml: PathLike, *, dynamic_shapes: Any = None) -> None:
    """Write a PyTorch module as IR. An ExportedProgram may stand in its place, and then needs no examples.

    The sizes are those of the examples, but for the ones that `dynamic_shapes` frees, as in `torch.export.export`.
    """
    require_torch()
    from twinfer.runtime.pytorch.programs import export_module, write_program

    for warning in write_program(export_module(module, example_inputs, dynamic_shapes), Path(xml)).warnings:
        warnings.warn(warning, stacklevel=2)


def add_environment(name: str, python: PathLike) -> None:
    """Offer the OpenVINO of another Python environment, given by its interpreter, as the devices `+NAME/OV:...`."""
    catalog.add_environments({name: os.fspath(python)})


def devices() -> list[DeviceInfo]:
    return list(list_devices(LocalTransport).devices)
