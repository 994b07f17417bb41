"""A request in text, whatever protocol brought it: its model, tokenizer, device, deadline and statistics."""

from __future__ import annotations

import asyncio
import contextlib
import threading
import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from twinfer.runtime.devices.catalog import DeviceId
from twinfer.runtime.errors import ModelError
from twinfer.runtime.generation import encoders
from twinfer.runtime.generation.answers import Delta, Generation
from twinfer.runtime.generation.errors import ParameterError
from twinfer.runtime.generation.export_files import TOKENIZER, stamp_folder
from twinfer.runtime.generation.messages import NewTokens
from twinfer.runtime.generation.ports import TextPorts, TextTask
from twinfer.runtime.workers import Run
from twinfer.service.dataplane.generations import Generations
from twinfer.service.models.model import Model
from twinfer.service.models.repository import Repository
from twinfer.service.scheduling.model_queue import QueuedCall
from twinfer.service.scheduling.scheduler import Scheduler
from twinfer.service.settings import Settings

if TYPE_CHECKING:
    from twinfer.runtime.generation.text_model import TextModel


class ListedModel(NamedTuple):
    name: str
    task: TextTask
    created: int
    """Its tokenizer's file was written at this Unix time."""


@dataclass(eq=False)
class TextCall:
    model: Model
    text: TextModel
    device: DeviceId
    started: float
    deadline: float
    answered_by: str = ""
    """This is the full id of the device that ran the latest step."""
    fallback_layers: int = 0
    new_tokens: NewTokens | None = None

    def note(self, run: Run) -> None:
        self.new_tokens = run.new_tokens
        self.answered_by = run.device
        self.fallback_layers = max(self.fallback_layers, run.fallback_layers)


class TextPlane:
    def __init__(self, repository: Repository, scheduler: Scheduler, settings: Settings) -> None:
        self._repository = repository
        self._scheduler = scheduler
        self._timeout = settings.timeout
        self._generations = Generations(scheduler, settings.max_queue)
        self._read: WeakKeyDictionary[Model, tuple[str, TextModel]] = WeakKeyDictionary()
        """Each comes with the stamp of the files that it was read from."""
        self._reading = threading.Lock()

    async def list_models(self) -> list[ListedModel]:
        """Return the newest version of each model that has a tokenizer, and the inputs and outputs for text."""
        models = [entry.current for _, entry in sorted(self._repository.entries.items()) if entry.current]
        return await asyncio.to_thread(lambda: list(filter(None, map(_describe, models))))

    def read(self, model: Model) -> TextModel:
        """Return the model's tokenizer and settings, which are read again when their files change. This blocks."""
        from twinfer.runtime.generation.text_model import TextModel

        folder = Path(model.source.xml).parent
        stamp = stamp_folder(folder)
        if (known := self._read.get(model)) and known[0] == stamp:
            return known[1]
        with self._reading:
            if model not in self._read or self._read[model][0] != stamp:
                try:
                    self._read[model] = stamp, TextModel(folder, model.signature, model.needs_whole_prompt)
                except ModelError as error:
                    raise ParameterError(f"model {model.name!r} cannot take text: {error}", "model") from None
            return self._read[model][1]

    @contextlib.asynccontextmanager
    async def open(self, name: str, task: TextTask, device: str | None) -> AsyncIterator[TextCall]:
        """Begin a request. The block's time and its failure count in the model's statistics."""
        started = time.monotonic()
        model = await self._repository.get(name)
        try:
            text = await asyncio.to_thread(self.read, model)
            text.require(task)
            yield TextCall(model, text, self._scheduler.device_for(model, device), started, started + self._timeout)
        except BaseException:
            model.statistics.stages.fail.add(time.monotonic() - started)
            raise
        model.statistics.record_success(time.monotonic() - started)

    async def generate(self, call: TextCall, generation: Generation) -> AsyncGenerator[Delta]:
        """Yield a delta for each token. The caller closes this, which frees the generation's place."""
        statistics = call.model.statistics.text
        is_first_answer = not call.answered_by
        steps = self._generations.run(call.model, call.device, generation, call.deadline)
        async with contextlib.aclosing(steps):
            async for delta, run in steps:
                call.note(run)
                statistics.generated_tokens += 1
                if generation.answer_length == 1:
                    first_token_at = time.monotonic()
                    statistics.prompt_tokens += generation.prompt_length
                    if is_first_answer:
                        statistics.first_token_seconds.add(first_token_at - call.started)
                elif delta.finish_reason:
                    seconds = max(time.monotonic() - first_token_at, 1e-6)
                    statistics.tokens_per_second.add((generation.answer_length - 1) / seconds)
                yield delta

    async def embed(self, call: TextCall, rows: Sequence[encoders.TokenRow]) -> list[np.ndarray]:
        pooling = await asyncio.to_thread(call.text.choose_pooling, call.model.options.pooling)
        return await self._encode(call, rows, partial(encoders.pool_embeddings, call.text.ports, pooling))

    async def score(self, call: TextCall, rows: Sequence[encoders.TokenRow]) -> list[float]:
        return list(map(float, await self._encode(call, rows, partial(encoders.score_relevance, call.text.ports))))

    async def _encode(
        self,
        call: TextCall,
        rows: Sequence[encoders.TokenRow],
        reduce: Callable[[encoders.TextBatch, Sequence[np.ndarray]], np.ndarray],
    ) -> list[np.ndarray]:
        results: dict[int, np.ndarray] = {}
        for batch in encoders.make_batches(call.text.ports, rows, call.text.pad_id):
            run = await self._scheduler.run(call.model, call.device, QueuedCall(batch.inputs, call.deadline))
            call.note(run)
            results.update(zip(batch.positions, reduce(batch, run.outputs), strict=True))
            call.model.statistics.text.prompt_tokens += sum(batch.lengths)
        return [results[position] for position in range(len(rows))]


def _describe(model: Model) -> ListedModel | None:
    tokenizer = Path(model.source.xml).with_name(TOKENIZER)
    try:
        return ListedModel(model.name, TextPorts.of(model.signature).task, int(tokenizer.stat().st_mtime))
    except (ModelError, FileNotFoundError):
        return None
