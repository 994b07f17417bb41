"""Triage, and the jobs that run it."""

import asyncio
from pathlib import Path

from fastapi import APIRouter, Request
from fastapi.responses import FileResponse

from twinfer.runtime.triage import DEFAULT_TIMEOUT, Control, TriageResult, triage
from twinfer.runtime.triage.run import device_of
from twinfer.service.core import Core, core_of
from twinfer.service.diffing import decode_request
from twinfer.service.models.model import Model
from twinfer.service.routes.common import ADMIN, body_of, model_of, model_route, takes
from twinfer.service.schemas.jobs import Job, JobList, TriageRequest
from twinfer.service.wire import bodies, documents

router = APIRouter(tags=["Triage"])


@model_route(router, "POST", "/triage", status_code=202, openapi_extra=takes(TriageRequest, {"devices": ["GPU"]}, True))
async def start_triage(request: Request) -> Job:
    """Start a job that finds the layers at fault on one device, explains the fault and shrinks it to a reproducer."""
    body, model = await body_of(request), await model_of(request)
    return await asyncio.to_thread(_submit, core_of(request), model, body, request.headers.get(bodies.JSON_LENGTH))


def _submit(core: Core, model: Model, body: bytes, json_length: str | None) -> Job:
    text, payload = bodies.split(body, json_length)
    asked = documents.parse(text, TriageRequest)
    asked = asked.model_copy(update={"timeout": asked.timeout or DEFAULT_TIMEOUT})
    wanted = decode_request(asked, payload, model.signature, core.settings.timeout)
    # What is wrong with the request is refused now, and does not become a failed job.
    device_of(wanted)
    wanted.given(model.signature)
    for name in [*wanted.outputs, *dict(wanted.expected)]:
        model.signature.output_index(name)
    graph = model.source.read()  # now, as the model may be deleted while the job waits

    def work(control: Control, bundle: Path) -> TriageResult:
        return triage(
            graph, wanted, core.disposable, bundle, budget=asked.budget, synthetic=asked.synthetic, control=control
        )

    return core.jobs.submit(model.name, model.version, wanted.devices[0], work)


@router.get("/v2/jobs")
def list_jobs(request: Request) -> JobList:
    """Newest first."""
    return JobList(jobs=core_of(request).jobs.all())


@router.get("/v2/jobs/{id}")
def get_job(request: Request, id: str) -> Job:
    return core_of(request).jobs.get(id)


@router.post("/v2/jobs/{id}/cancel")
def cancel_job(request: Request, id: str) -> Job:
    return core_of(request).jobs.cancel(id)


@router.delete("/v2/jobs/{id}", status_code=204, dependencies=ADMIN)
def delete_job(request: Request, id: str) -> None:
    """Cancel it, and remove its result and its reproducer."""
    core_of(request).jobs.delete(id)


@router.get(
    "/v2/jobs/{id}/repro.zip", response_class=FileResponse, responses={200: {"content": {"application/zip": {}}}}
)
def get_reproducer(request: Request, id: str) -> FileResponse:
    """The model, its tensors, repro.py and report.md. Further faults are in folders of their own."""
    return FileResponse(core_of(request).jobs.bundle(id), media_type="application/zip", filename="repro.zip")
