"""A diff as a job. Its tensors stay on the server, to be looked at in parts and triaged."""

import asyncio
import contextlib
import re
from collections.abc import AsyncGenerator, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import numpy as np
from fastapi import APIRouter, Query, Request, Response
from starlette.formparsers import MultiPartException, MultiPartParser

from twinfer.runtime.diff import EXPECTED, DiffRequest, diff
from twinfer.runtime.diff.report import Verdict
from twinfer.runtime.diff.request import REFERENCE
from twinfer.runtime.diff.views import HeatMap, Histogram
from twinfer.runtime.errors import InputError
from twinfer.runtime.triage import DEFAULT_TIMEOUT, Control
from twinfer.service import documents
from twinfer.service.core import Core
from twinfer.service.errors import ConflictError
from twinfer.service.http import bodies
from twinfer.service.http.diffing import decode_request
from twinfer.service.http.routes.common import core_of, document_of, model_of, model_route, takes
from twinfer.service.http.routes.jobs import submit_triage
from twinfer.service.models.model import Model
from twinfer.service.results.stored_diff import PAGE, StoredDiff, store
from twinfer.service.schemas import diff as schemas
from twinfer.service.schemas.jobs import Job, TriageOfDiff
from twinfer.service.schemas.results import DiffSummary, Values
from twinfer.service.wire import tensor_files

router = APIRouter(tags=["Diff"])

_DIFF = "/v2/jobs/{id}/diff"
_TENSOR_PART = re.compile(r"(input|expected)(?:\.([0-9]{1,6}))?")
_USAGE = "send multipart/form-data with the parts `request`, `input` and `expected`"
_FILE = {"type": "string", "format": "binary"}
_FORM = {
    "type": "object",
    "properties": {
        "request": {"type": "string", "description": "A diff's request, in JSON"},
        "input": _FILE | {"description": "A .npz, JSON or .npy. The part `input.N` is a .npy for the Nth input"},
        "expected": _FILE | {"description": "The same, for outputs"},
    },
}

Part = tuple[str, str, bytes]
"""A part of a form is its name, its file's name, and its content."""


@model_route(
    router,
    "POST",
    "/diffs",
    status_code=202,
    openapi_extra={"requestBody": {"required": True, "content": {"multipart/form-data": {"schema": _FORM}}}},
)
async def start_diff(request: Request) -> Job:
    """Start a diff as a job, which keeps its tensors."""
    parts, model = await _parts(request), await model_of(request)
    return await asyncio.to_thread(_submit, core_of(request), model, parts)


async def _parts(request: Request) -> list[Part]:
    limit = core_of(request).settings.max_body
    if not request.headers.get("content-type", "").lower().startswith("multipart/form-data"):
        raise InputError(_USAGE)

    async def body() -> AsyncGenerator[bytes, None]:
        async for chunk in bodies.chunks(request, limit, "--max-body"):
            yield chunk

    try:
        form = await MultiPartParser(request.headers, body(), max_part_size=limit).parse()
    except (MultiPartException, ValueError) as error:
        raise InputError(f"the multipart form is malformed: {error}") from None
    try:
        return [
            (name, name, part.encode()) if isinstance(part, str) else (name, part.filename or name, await part.read())
            for name, part in form.multi_items()
        ]
    finally:
        await form.close()


def _submit(core: Core, model: Model, parts: list[Part]) -> Job:
    wanted = _request_in(parts, model, core)
    wanted.given(model.signature)

    def work(control: Control, folder: Path) -> Verdict:
        def progress(what: str, done: int, total: int) -> None:
            control.announce(f"{what} ({done} of {total})" if total else what, 0)

        report = diff(model.source, wanted, core.disposable, progress, model.signature)
        control.announce("storing the outputs", 0)
        store(folder, report, wanted.tolerance, model.stamp, wanted.repeat)
        return report.verdict

    return core.jobs.submit(model.name, model.version, ", ".join(wanted.devices), work, "diff")


def _request_in(parts: list[Part], model: Model, core: Core) -> DiffRequest:
    signature, limit = model.signature, core.settings.max_body
    text, payload = bodies.split(next((data for name, _, data in parts if name == "request"), b""), None)
    wanted = decode_request(documents.parse(text, schemas.DiffRequest), payload, model, core.settings.timeout)
    inputs, expected = [*wanted.inputs], [*wanted.expected]
    for name, label, data in (part for part in parts if part[0] != "request"):
        if not (match := _TENSOR_PART.fullmatch(name)):
            raise InputError(f"there is no part {name[:40]!r}: {_USAGE}")
        position = int(match[2]) if match[2] else None
        try:
            if match[1] == "input":
                inputs += signature.convert_inputs(tensor_files.read(data, signature.inputs, position, "inputs", limit))
            else:
                named = tensor_files.read(data, signature.outputs, position, "outputs", limit)
                expected += signature.convert_outputs(named)
        except InputError as error:
            raise InputError(f"{label[:200]}: {error}") from None
    if callable(wanted.steps) and (inputs or expected):
        raise InputError("a `prompt` settles every input, so it cannot go with tensor files")
    return replace(wanted, inputs=inputs, expected=expected)


@contextlib.contextmanager
def _open_diff(request: Request, job_id: str) -> Iterator[StoredDiff]:
    with core_of(request).jobs.open_results(job_id, "diff") as folder:
        yield StoredDiff(folder)


@router.get(_DIFF, response_model=DiffSummary)
def get_diff(request: Request, id: str) -> Response:
    with _open_diff(request, id) as stored:
        return bodies.reply(stored.summary)


@router.get(_DIFF + "/values")
def get_values(
    request: Request,
    id: str,
    device: str,
    output: str,
    start: Annotated[int, Query(ge=0, lt=1 << 56)] = 0,
    count: Annotated[int, Query(ge=1, le=1000)] = PAGE,
    mismatched: bool = False,
    pairs: bool = False,
) -> Values:
    """Get every device's values. `mismatched` keeps those that `device` got wrong; `pairs` reads complex ones."""
    with _open_diff(request, id) as stored:
        return stored.values(device, output, start, count, mismatched, pairs)


@router.get(_DIFF + "/heatmap", response_model=HeatMap)
def get_heat_map(request: Request, id: str, device: str, output: str, slice: str | None = None) -> Response:
    """Get an error map. `slice` is like `0,*,:,16:64`: an index, the worst along the axis, and two ranges to plot."""
    with _open_diff(request, id) as stored:
        return bodies.reply(stored.heat_map(device, output, slice))


@router.get(_DIFF + "/histogram")
def get_histogram(request: Request, id: str, device: str, output: str) -> Histogram:
    with _open_diff(request, id) as stored:
        return stored.histogram(device, output)


@router.post(
    "/v2/jobs/{id}/triage", status_code=202, tags=["Triage"], openapi_extra=takes(TriageOfDiff, {"device": "GPU"}, True)
)
async def triage_diff(request: Request, id: str) -> Job:
    """Start a triage on a stored diff's steps, baseline, tolerance and options."""
    core, asked = core_of(request), await document_of(request, TriageOfDiff)

    def read() -> tuple[StoredDiff, list[list[np.ndarray]], Job]:
        with _open_diff(request, id) as stored:
            return stored, stored.steps(), core.jobs.get(id)

    stored, steps, job = await asyncio.to_thread(read)
    model = await core.repository.get(job.model_name or "", job.model_version)
    if model.stamp != stored.stamp:
        raise ConflictError(f"model {model.name!r} has been replaced since this diff; run the diff again")

    def submit() -> Job:
        names = [spec.name for spec in model.signature.inputs]
        baseline = stored.summary["baseline"]
        wanted = DiffRequest(
            steps=[model.signature.convert_inputs(zip(names, inputs, strict=True)) for inputs in steps],
            repeat=stored.repeat(asked.device),
            outputs=[output["name"] for output in stored.summary["outputs"]],
            devices=[asked.device],
            baseline=REFERENCE if baseline == EXPECTED else baseline,
            expected=model.signature.convert_outputs(stored.expected()),
            options={name: options for name in (baseline, asked.device) if (options := stored.options(name))},
            tolerance=stored.tolerance,
            timeout=min(DEFAULT_TIMEOUT, core.settings.timeout),
        )
        return submit_triage(core, model, wanted, asked)

    return await asyncio.to_thread(submit)
