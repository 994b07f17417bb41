"""Triage, and the jobs that run it."""

import asyncio
from pathlib import Path
from typing import Any

from fastapi import APIRouter, Request, Response
from fastapi.responses import FileResponse, PlainTextResponse

from twinfer.runtime.diff import DiffRequest
from twinfer.runtime.triage import DEFAULT_TIMEOUT, Control, TriageResult, triage
from twinfer.runtime.triage.run import device_of
from twinfer.service import documents
from twinfer.service.core import Core
from twinfer.service.http import bodies
from twinfer.service.http.diffing import decode_request
from twinfer.service.http.routes.common import ADMIN, body_of, core_of, json_length_of, model_of, model_route, takes
from twinfer.service.jobs import BUNDLE
from twinfer.service.models.comparing import needs_original, triage_original
from twinfer.service.models.model import Model
from twinfer.service.results import bundles
from twinfer.service.results.drawing import draw_faults
from twinfer.service.schemas.jobs import Job, JobList, TriageOptions, TriageRequest, describe_request
from twinfer.service.schemas.results import Drawings

router = APIRouter(tags=["Triage"])

_DRAWINGS = "graph.json"


@model_route(router, "POST", "/triage", status_code=202, openapi_extra=takes(TriageRequest, {"devices": ["CPU"]}, True))
async def start_triage(request: Request) -> Job:
    """Start a job that finds the layers at fault on one device, explains the fault and shrinks it to a reproducer."""
    body, model = await body_of(request), await model_of(request)
    return await asyncio.to_thread(_submit, core_of(request), model, body, json_length_of(request))


def _submit(core: Core, model: Model, body: bodies.Body, json_length: str | None) -> Job:
    text, payload = bodies.split(body, json_length)
    asked = documents.parse(text, TriageRequest)
    asked = asked.model_copy(update={"timeout": asked.timeout or DEFAULT_TIMEOUT})
    wanted = decode_request(asked, payload, model, core.settings.timeout)
    return submit_triage(core, model, wanted, asked, **describe_request(asked))


def submit_triage(core: Core, model: Model, wanted: DiffRequest, asked: TriageOptions, **about: Any) -> Job:
    # What is wrong with the request is refused now, and does not become a failed job.
    device_of(wanted)
    wanted.given(model.signature)
    for name in [*wanted.outputs, *dict(wanted.expected)]:
        model.signature.output_index(name)
    graph = model.source.read()  # now, as the model may be deleted while the job waits

    def work(control: Control, folder: Path) -> TriageResult:
        options: dict[str, Any] = {
            "budget": asked.budget,
            "synthetic": asked.synthetic,
            "depth": True,
            "control": control,
        }
        if needs_original(model, wanted):
            result, drawn = triage_original(model, wanted, core.disposable, folder / BUNDLE, **options)
        else:
            result, drawn = triage(graph, wanted, core.disposable, folder / BUNDLE, **options), graph
        (folder / _DRAWINGS).write_text(draw_faults(drawn, result.faults).model_dump_json(), encoding="utf-8")
        return result

    return core.jobs.submit(model.name, model.version, wanted.devices[0], work, model_stamp=model.stamp, **about)


def _check_model(core: Core, job: Job) -> Job:
    """Return the job, saying whether its model's name and version still stand for the same files."""
    if job.model_stamp is None or not core.ready:
        return job
    entry = core.repository.entries.get(job.model_name or "")
    version = entry.found.versions.get(int(job.model_version or 0)) if entry else None
    return job.model_copy(update={"model_is_current": version is not None and version.stamp == job.model_stamp})


@router.get("/v2/jobs")
def list_jobs(request: Request) -> JobList:
    """List the jobs, newest first."""
    core = core_of(request)
    return JobList(jobs=[_check_model(core, job) for job in core.jobs.all()])


@router.get("/v2/jobs/{id}")
def get_job(request: Request, id: str) -> Job:
    core = core_of(request)
    return _check_model(core, core.jobs.get(id))


@router.post("/v2/jobs/{id}/cancel")
def cancel_job(request: Request, id: str) -> Job:
    return core_of(request).jobs.cancel(id)


@router.delete("/v2/jobs/{id}", status_code=204, dependencies=ADMIN)
def delete_job(request: Request, id: str) -> None:
    """Cancel the job, and remove its result and its reproducer."""
    core_of(request).jobs.delete(id)


@router.get(
    "/v2/jobs/{id}/repro.zip", response_class=FileResponse, responses={200: {"content": {"application/zip": {}}}}
)
def get_reproducer(request: Request, id: str, folder: str = ".") -> Response:
    """Download the model, its tensors, repro.py and report.md. `folder` picks one of the further faults."""
    with core_of(request).jobs.open_bundle(id) as bundle:
        if folder == ".":
            return FileResponse(bundle, media_type="application/zip", filename="repro.zip")
        return Response(bundles.part(bundle, folder), media_type="application/zip")


@router.get("/v2/jobs/{id}/report.md", response_class=Response, responses={200: {"content": {"text/plain": {}}}})
def get_report(request: Request, id: str, folder: str = ".") -> Response:
    """Get the report for a bug tracker. `folder` is a fault's `reproducer`."""
    with core_of(request).jobs.open_bundle(id) as bundle:
        return PlainTextResponse(bundles.read(bundle, "report.md", folder))


@router.get("/v2/jobs/{id}/graph")
def get_graph(request: Request, id: str) -> Drawings:
    """Get the layers around each fault of a triage, laid out."""
    with core_of(request).jobs.open_results(id, "triage") as folder:
        file = folder / _DRAWINGS
        return Drawings.model_validate_json(file.read_bytes()) if file.exists() else Drawings(drawings=[])
