"""An inference call, from the request's bytes to the reply's."""

import time
from typing import Any

from fastapi import Response

from twinfer.runtime.dtypes import DType
from twinfer.runtime.errors import DeadlineError
from twinfer.runtime.workers import Run, SequenceStep
from twinfer.service.errors import TimeIsUpError
from twinfer.service.http import bodies, envelopes
from twinfer.service.models.model import Model
from twinfer.service.models.repository import Repository
from twinfer.service.scheduling.lane import Call
from twinfer.service.scheduling.scheduler import Scheduler
from twinfer.service.wire import tensors

_REMEMBERED_SEQUENCES = 100_000
_BINARY_SPEEDUP = 32
"""About how many times faster than JSON a tensor's bytes are handled."""


class Inference:
    def __init__(self, repository: Repository, scheduler: Scheduler, timeout: float) -> None:
        self._repository, self._scheduler, self._timeout = repository, scheduler, timeout
        self._sequence_versions: dict[tuple[str, int | str], int] = {}

    async def answer(self, name: str, version: str | None, body: bytes, headers: bodies.Headers) -> Response:
        started = time.monotonic()
        model = await self._repository.get(name, version)
        try:
            text, payload = bodies.split(body, json_length := bodies.json_length(headers))
            if json_length is not None and not text:
                letter = envelopes.BARE
            else:
                letter = await bodies.in_proportion(len(text), envelopes.open_letter, text)
            options, step = letter.envelope.options, letter.envelope.step
            if step and version is None:
                model = await self._holder_of(step, model)
            form = letter.envelope.form(model)
            # In bytes of JSON that would take as long. Strings may be images, which are slow whatever their size.
            effort = bodies.QUICK_BYTES if form.has_strings else len(text) + len(body) // _BINARY_SPEEDUP
            inputs = await bodies.in_proportion(effort if text else len(body), letter.inputs, model, form, payload)
            timeout = min(options.timeout / 1e6 or self._timeout, self._timeout)
            call = Call(inputs, started + timeout, step, options.priority)
            try:
                run = await self._scheduler.run(model, self._scheduler.device_for(model, options.device), call)
            except DeadlineError:
                if timeout < self._timeout:  # the caller's choice, which is no fault of the server's
                    raise TimeIsUpError(f"the call's own timeout of {options.timeout} µs has passed") from None
                raise
            computed, encoding = time.monotonic(), headers.get(b"accept-encoding", b"").decode("latin-1")
            effort = _encoding_effort(form.wanted, run, encoding)
            reply = await bodies.in_proportion(effort, _reply, model, letter.id, form.wanted, run, encoding)
        except BaseException:
            model.statistics.stages.fail.add(time.monotonic() - started)
            raise
        finished = time.monotonic()
        model.statistics.stages.compute_input.add(call.arrived - started)
        model.statistics.stages.compute_output.add(finished - computed)
        model.statistics.succeeded(finished - started)
        return reply

    async def _holder_of(self, step: SequenceStep, newest: Model) -> Model:
        """A sequence stays with the version that it started on, as its state is there."""
        key = newest.name, step.id
        started_on = self._sequence_versions.pop(key, newest.version)
        model = newest
        if not step.start and str(started_on) in self._repository.versions(newest.name):
            model = await self._repository.get(newest.name, str(started_on))
        self._sequence_versions[key] = model.version
        if len(self._sequence_versions) > _REMEMBERED_SEQUENCES:
            del self._sequence_versions[next(iter(self._sequence_versions))]
        return model


def _encoding_effort(wanted: list[tensors.Wanted], run: Run, encoding: str) -> int:
    effort = 0
    for output in wanted:
        copied = output.binary and not output.classes and output.datatype.element is not DType.string
        array = run.outputs[output.position]
        effort += array.nbytes // _BINARY_SPEEDUP if copied and encoding not in bodies.ENCODINGS else 16 * array.size
    return effort


def _reply(model: Model, identity: str | None, wanted: list[tensors.Wanted], run: Run, encoding: str) -> Response:
    blobs: list[memoryview] = []
    document: dict[str, Any] = {
        "model_name": model.name,
        "model_version": str(model.version),
        "parameters": {"device": run.device, "fallback_layers": run.fallback_layers},
        "outputs": [tensors.encode(output, run.outputs[output.position], blobs, model.labels) for output in wanted],
    }
    if identity is not None:
        document["id"] = identity
    return bodies.reply(document, blobs, encoding)
