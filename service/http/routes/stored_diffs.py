"""A diff as a job. Its tensors stay on the server, to be looked at in parts and triaged."""

import asyncio
import contextlib
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Annotated

from fastapi import APIRouter, Query, Request, Response

from twinfer.runtime.diff import DiffRequest
from twinfer.runtime.diff.report import Verdict
from twinfer.runtime.diff.views import HeatMap, Histogram
from twinfer.runtime.errors import InputError
from twinfer.runtime.triage import Control
from twinfer.service import documents
from twinfer.service.core import Core
from twinfer.service.http import bodies
from twinfer.service.http.diffing import decode_request
from twinfer.service.http.routes.common import core_of, model_of, model_route
from twinfer.service.http.tensor_form import EXPECTED, INPUT, TensorForm, takes_form
from twinfer.service.models.comparing import diff_model
from twinfer.service.models.model import Model
from twinfer.service.results.stored_diff import PAGE, StoredDiff, store
from twinfer.service.schemas import diff as schemas
from twinfer.service.schemas.jobs import Job, describe_request
from twinfer.service.schemas.results import DiffSummary, Values

router = APIRouter(tags=["Diff"])

_DIFF = "/v2/jobs/{id}/diff"
_FORM = takes_form(schemas.DiffRequest, {"devices": ["CPU"]}, INPUT, EXPECTED)


@model_route(router, "POST", "/diffs", status_code=202, openapi_extra=_FORM)
async def start_diff(request: Request) -> Job:
    """Start a diff as a job, which keeps its tensors."""
    core = core_of(request)
    form = await TensorForm.receive(request, core.settings.max_body, INPUT, EXPECTED)
    return await asyncio.to_thread(_submit, core, await model_of(request), form)


def _submit(core: Core, model: Model, form: TensorForm) -> Job:
    text, payload = bodies.split(form.request, None)
    asked = documents.parse(text, schemas.DiffRequest)
    wanted = _add_files(decode_request(asked, payload, model, core.settings.timeout), form, model)
    wanted.given(model.signature)

    def work(control: Control, folder: Path) -> Verdict:
        def progress(what: str, done: int, total: int) -> None:
            control.announce(f"{what} ({done} of {total})" if total else what, 0)

        report = diff_model(model, wanted, core.disposable, progress)
        control.announce("storing the outputs", 0)
        store(folder, report, wanted.tolerance, model.stamp, wanted.repeat)
        return report.verdict

    about = describe_request(asked, [file.name for file in form.files])
    devices = ", ".join(wanted.devices)
    return core.jobs.submit(model.name, model.version, devices, work, "diff", model_stamp=model.stamp, **about)


def _add_files(wanted: DiffRequest, form: TensorForm, model: Model) -> DiffRequest:
    if callable(wanted.steps) and form.files:
        raise InputError("a `prompt` settles every input, so it cannot go with tensor files")
    inputs, expected = (form.read_tensors(side, model.signature) for side in (INPUT, EXPECTED))
    return replace(wanted, inputs=[*wanted.inputs, *inputs], expected=[*wanted.expected, *expected])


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
    slice: str | None = None,
    index: str | None = None,
) -> Values:
    """Get every device's values. `mismatched` keeps those that `device` got wrong; `pairs` reads complex ones.

    `slice` keeps those that its error map covers. With an `index` such as `0,3,5`, the page starts there.
    """
    with _open_diff(request, id) as stored:
        return stored.values(device, output, start, count, mismatched, pairs, slice, index)


@router.get(_DIFF + "/heatmap", response_model=HeatMap)
def get_heat_map(request: Request, id: str, device: str, output: str, slice: str | None = None) -> Response:
    """Get an error map. `slice` is like `0,*,:,16:64`: an index, the worst along the axis, and two ranges to plot."""
    with _open_diff(request, id) as stored:
        return bodies.reply(stored.heat_map(device, output, slice))


@router.get(_DIFF + "/histogram")
def get_histogram(request: Request, id: str, device: str, output: str) -> Histogram:
    with _open_diff(request, id) as stored:
        return stored.histogram(device, output)
