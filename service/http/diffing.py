"""A diff call, from the request's bytes to the reply's."""

import asyncio
import threading
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from fastapi import Response

from twinfer.runtime.analysis.signature import Signature
from twinfer.runtime.diff import DiffReport, DiffRequest, Tolerance
from twinfer.runtime.diff.prompt import apply_prompt
from twinfer.runtime.diff.request import Tensors
from twinfer.runtime.dtypes import DType
from twinfer.runtime.errors import DeadlineError, InputError
from twinfer.runtime.workers import DisposableWorkers
from twinfer.service import documents
from twinfer.service.datatypes import datatype_of
from twinfer.service.errors import BusyError
from twinfer.service.http import bodies
from twinfer.service.models.comparing import choose_baseline, diff_model, needs_original
from twinfer.service.models.model import Model
from twinfer.service.schemas import diff as schemas
from twinfer.service.settings import Settings
from twinfer.service.wire import tensors

_AT_ONCE = 2
"""Each diff has worker processes of its own."""


class Diffing:
    def __init__(self, settings: Settings, workers: DisposableWorkers) -> None:
        self._settings, self._workers = settings, workers
        self._slots = asyncio.Semaphore(_AT_ONCE)
        self._callers = 0

    async def answer(self, model: Model, body: bodies.Body, json_length: str | None) -> Response:
        if self._callers >= _AT_ONCE + self._settings.max_queue:
            raise BusyError(f"{self._callers} diffs are already running or waiting")
        self._callers += 1
        abandoned = threading.Event()
        try:
            await self._slots.acquire()
            # The slot is the thread's, which goes on to its next step after a caller has left.
            work = asyncio.create_task(asyncio.to_thread(self._answer, model, body, json_length, abandoned))
            work.add_done_callback(lambda _: self._slots.release())
            return await asyncio.shield(work)
        finally:
            abandoned.set()
            self._callers -= 1

    def _answer(self, model: Model, body: bodies.Body, json_length: str | None, abandoned: threading.Event) -> Response:
        def progress(what: str, done: int, total: int) -> None:
            if abandoned.is_set():
                raise DeadlineError("the caller has left")

        text, payload = bodies.split(body, json_length)
        asked = documents.parse(text, schemas.DiffRequest)
        wanted = tensors.bind_outputs(asked.outputs, model.signature, binary=False)
        request = decode_request(asked, payload, model, self._settings.timeout)
        report = diff_model(model, request, self._workers, progress)
        return _reply(model, report, wanted if asked.return_outputs else [])


def decode_request(
    asked: schemas.DiffRequest, payload: tensors.Payload, model: Model, longest_timeout: float
) -> DiffRequest:
    signature = model.signature
    request = DiffRequest(
        inputs=tensors.decode_inputs(asked.inputs, payload, signature),
        outputs=[output.name for output in asked.outputs],
        baseline=asked.baseline if "baseline" in asked.model_fields_set else choose_baseline(model),
        expected=[(tensor.name, tensors.decode(tensor, payload)[1]) for tensor in asked.expected],
        tolerance=Tolerance.of(asked.tolerance.rtol, asked.tolerance.atol) if asked.tolerance else None,
        seed=asked.generate.seed,
        shapes=asked.generate.shapes,
        timeout=min(asked.timeout or longest_timeout, longest_timeout),
        options=asked.options,
        steps=_decode_steps(asked.steps, payload, signature) if isinstance(asked.steps, list) else asked.steps,
        repeat=asked.repeat,
        sweep=asked.sweep,
    )
    payload.finish()
    request = replace(request, devices=asked.devices or request.devices)
    request.require_tuning_options()
    needs_original(model, request)
    return apply_prompt(request, asked.prompt, asked.max_tokens, Path(model.source.xml), signature)


def _decode_steps(steps: list[schemas.Step], payload: tensors.Payload, signature: Signature) -> list[Tensors]:
    decoded: list[Tensors] = []
    for number, step in enumerate(steps):
        try:
            decoded.append(tensors.decode_inputs(step.inputs, payload, signature))
        except InputError as error:
            raise type(error)(f"step {number}: {error}") from None
    return decoded


def _reply(model: Model, report: DiffReport, wanted: list[tensors.BoundOutput]) -> Response:
    document = {"model_name": model.name, "model_version": str(model.version), **report.summary()}
    blobs: list[memoryview] = []
    for entry, result in zip(document["results"], report.results, strict=True):
        arrays = [(form, result.outputs.get(model.signature.outputs[form.position].name)) for form in wanted]
        entry["outputs"] = [_as_it_is(form, array, blobs) for form, array in arrays if array is not None]
    return bodies.reply(document, blobs)


def _as_it_is(form: tensors.BoundOutput, array: np.ndarray, blobs: list[memoryview]) -> dict[str, Any]:
    """A faulty device may give another type or shape than the model declares, and the reply must show it."""
    if array.dtype != form.datatype.element.numpy or (form.datatype.paired and array.shape[-1:] != (2,)):
        form = form._replace(datatype=datatype_of(DType.of(array)))
    if form.datatype.element is DType.string and not form.binary:
        readable = [item.decode(errors="backslashreplace").encode() for item in array.flat]
        array = np.array(readable, object).reshape(array.shape)
    return tensors.encode(form._replace(classes=0), array, blobs)
