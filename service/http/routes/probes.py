"""A probe as a job."""

import asyncio
from pathlib import Path

from fastapi import APIRouter, Request, Response

from twinfer.runtime.devices.catalog import DeviceId
from twinfer.runtime.diff.report import Verdict
from twinfer.runtime.probe import ProbeReport, Selection, sharded_probe
from twinfer.runtime.probe.cases import cases
from twinfer.runtime.triage import Control
from twinfer.service.core import Core
from twinfer.service.http.routes.common import core_of, document_of, takes
from twinfer.service.jobs import BUNDLE
from twinfer.service.results import bundles
from twinfer.service.schemas.jobs import Job, ProbeRequest

router = APIRouter(tags=["Probe"])

_TIMEOUT = 60.0


@router.post(
    "/v2/probe",
    status_code=202,
    openapi_extra=takes(ProbeRequest, {"device": "CPU", "ops": ["Add"], "types": ["i64"]}, True),
)
async def start_probe(request: Request) -> Job:
    """Start a job that runs each op's samples on one device, and shrinks what fails to reproducers."""
    return await asyncio.to_thread(_submit, core_of(request), await document_of(request, ProbeRequest))


def _submit(core: Core, asked: ProbeRequest) -> Job:
    selection = Selection(asked.ops, asked.types, asked.random_graphs, asked.seed, asked.every)
    # What is wrong with the request is refused now, and does not become a failed job.
    DeviceId.parse(asked.device)
    cases(selection)

    def work(control: Control, folder: Path) -> Verdict:
        def progress(what: str, done: int, total: int) -> None:
            control.announce(f"case {done + 1} of {total}; {what}", done)

        report = sharded_probe(
            asked.device,
            selection,
            core.disposable,
            folder / BUNDLE,
            budget=asked.budget,
            timeout=min(_TIMEOUT, core.settings.timeout),
            progress=progress,
        )
        return report.verdict

    return core.jobs.submit(None, None, asked.device, work, "probe", request=asked.model_dump(exclude_unset=True))


@router.get("/v2/jobs/{id}/probe", response_model=ProbeReport)
def get_probe(request: Request, id: str) -> Response:
    """Get every case's outcome, and the findings, ranked."""
    with core_of(request).jobs.open_bundle(id, "probe") as bundle:
        return Response(bundles.read(bundle, "report.json"), media_type="application/json")
