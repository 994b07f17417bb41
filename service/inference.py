"""An inference call, from the request's bytes to the reply's."""

import time
from collections.abc import Mapping
from typing import Any

import numpy as np
from fastapi import Response

from twinfer.runtime.dtypes import DType
from twinfer.runtime.errors import InputError
from twinfer.runtime.workers import Run, SequenceStep
from twinfer.service.models.model import Model
from twinfer.service.models.repository import Repository
from twinfer.service.scheduling.lane import Call
from twinfer.service.scheduling.scheduler import Scheduler
from twinfer.service.schemas.inference import InferParameters, InferRequest
from twinfer.service.wire import bodies, documents, tensors

_DEFAULTS = InferParameters()
_BARE = InferRequest(inputs=[], parameters=InferParameters(binary_data_output=True))
_REMEMBERED_SEQUENCES = 100_000
_BINARY_SPEEDUP = 32
"""About how many times faster than JSON a tensor's bytes are handled."""


class Inference:
    def __init__(self, repository: Repository, scheduler: Scheduler, timeout: float) -> None:
        self._repository, self._scheduler, self._timeout = repository, scheduler, timeout
        self._sequence_versions: dict[tuple[str, int | str], int] = {}

    async def answer(self, name: str, version: str | None, body: bytes, headers: Mapping[str, str]) -> Response:
        started = time.monotonic()
        model = await self._repository.get(name, version)
        try:
            text, payload = bodies.split(body, json_length := headers.get(bodies.JSON_LENGTH))
            bare = json_length is not None and not text
            request = _BARE if bare else await bodies.in_proportion(len(text), documents.parse, text, InferRequest)
            options = request.parameters or _DEFAULTS
            if (step := _step(options)) and version is None:
                model = await self._holder_of(step, model)
            wanted = tensors.wanted_outputs(request.outputs, model.signature, options.binary_data_output)
            effort = len(body) if bare else _decoding_effort(request, len(text), len(body))
            inputs = await bodies.in_proportion(effort, _inputs, model, request, payload)
            timeout = min(options.timeout / 1e6 or self._timeout, self._timeout)
            call = Call(inputs, started + timeout, step, options.priority)
            run = await self._scheduler.run(model, self._scheduler.device_for(model, options.device), call)
            computed, encoding = time.monotonic(), headers.get("accept-encoding", "")
            effort = _encoding_effort(wanted, run, encoding)
            reply = await bodies.in_proportion(effort, _reply, model, request.id, wanted, run, encoding)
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


def _step(options: InferParameters) -> SequenceStep | None:
    if options.sequence_id:
        return SequenceStep(options.sequence_id, options.sequence_start, options.sequence_end)
    if options.sequence_start or options.sequence_end:
        raise InputError("sequence_start and sequence_end need a sequence_id")
    return None


def _decoding_effort(request: InferRequest, text_size: int, body_size: int) -> int:
    """In bytes of JSON that would take as long. BYTES may be images, which are slow whatever their size."""
    if any(tensor.datatype.upper() in ("BYTES", "STRING") for tensor in request.inputs):
        return bodies.QUICK_BYTES
    return text_size + body_size // _BINARY_SPEEDUP


def _encoding_effort(wanted: list[tensors.Wanted], run: Run, encoding: str) -> int:
    def effort(output: tensors.Wanted) -> int:
        copied = output.binary and not output.classes and output.datatype.element is not DType.string
        array = run.outputs[output.position]
        return array.nbytes // _BINARY_SPEEDUP if copied and encoding not in bodies.ENCODINGS else 16 * array.size

    return sum(map(effort, wanted))


def _inputs(model: Model, request: InferRequest, payload: tensors.Payload) -> list[np.ndarray]:
    if request is _BARE:
        named = tensors.decode_bare(payload, model.signature)
    else:
        named = tensors.decode_inputs(request.inputs, payload, model.signature)
    payload.finish()
    inputs = model.signature.arrange(named)
    if model.options.max_batch_size and len(sizes := set(map(len, inputs))) > 1:
        raise InputError(f"the inputs must share one batch size, but have {sorted(sizes)}")
    return inputs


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
