"""Jobs that go on from a stored diff, with its tensors and settings: a triage, and a mend."""

import asyncio
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from fastapi import APIRouter, Request, Response
from fastapi.responses import FileResponse

from twinfer.runtime.diff import EXPECTED, DiffRequest
from twinfer.runtime.diff.prompt import apply_prompt
from twinfer.runtime.diff.report import Verdict
from twinfer.runtime.diff.request import REFERENCE
from twinfer.runtime.mend import MendResult
from twinfer.runtime.triage import DEFAULT_TIMEOUT, Control
from twinfer.service.errors import ConflictError, NotFoundError
from twinfer.service.http.routes.common import ADMIN, core_of, document_of, takes
from twinfer.service.http.routes.jobs import submit_triage
from twinfer.service.models.comparing import needs_original
from twinfer.service.models.model import Model
from twinfer.service.results import stored_mend
from twinfer.service.results.stored_diff import StoredDiff
from twinfer.service.schemas.jobs import Job, MendOfDiff, TriageOfDiff

router = APIRouter(tags=["Triage"])


class _FollowUp(NamedTuple):
    model: Model
    wanted: DiffRequest
    about: dict[str, Any]
    """The new job's record gets these fields."""


async def _follow_up(request: Request, diff_id: str, device: str) -> _FollowUp:
    """Return a stored diff's request for one device. If that device was its baseline, the reference takes its place."""
    core = core_of(request)

    def read() -> tuple[StoredDiff, list[list[np.ndarray]], list[tuple[str, np.ndarray]], Job]:
        with core.jobs.open_results(diff_id, "diff") as folder:
            stored = StoredDiff(folder)
            return stored, stored.steps(), stored.expected(), core.jobs.get(diff_id)

    stored, steps, expected, job = await asyncio.to_thread(read)
    model = await core.repository.get(job.model_name or "", job.model_version)
    if model.stamp != stored.stamp:
        raise ConflictError(f"model {model.name!r} has been replaced since this diff; run the diff again")
    names = [spec.name for spec in model.signature.inputs]
    baseline = REFERENCE if stored.summary["baseline"] in (EXPECTED, device) else stored.summary["baseline"]
    options = {name: options for name in (baseline, device) if (options := stored.options(name))}

    def build() -> DiffRequest:
        prompt = stored.summary.get("prompt") or {}
        wanted = DiffRequest(
            steps=None if prompt else [model.signature.convert_inputs(zip(names, x, strict=True)) for x in steps],
            repeat=stored.repeat(device),
            outputs=[output["name"] for output in stored.summary["outputs"]],
            devices=[device],
            baseline=baseline,
            expected=model.signature.convert_outputs(expected),
            options=options,
            tolerance=stored.tolerance,
            timeout=min(DEFAULT_TIMEOUT, core.settings.timeout),
        )
        xml = Path(model.source.xml)
        return apply_prompt(wanted, prompt.get("text"), prompt.get("max_tokens"), xml, model.signature)

    settings = (job.request or {}) | {"devices": [device], "baseline": baseline, "options": options}
    about = {"origin": diff_id, "request": settings, "brought": job.brought}
    return _FollowUp(model, await asyncio.to_thread(build), about)


@router.post("/v2/jobs/{id}/triage", status_code=202, openapi_extra=takes(TriageOfDiff, {"device": "CPU"}, True))
async def triage_diff(request: Request, id: str) -> Job:
    """Start a triage on a stored diff's steps, baseline, tolerance and options."""
    asked = await document_of(request, TriageOfDiff)
    model, wanted, about = await _follow_up(request, id, asked.device)
    return await asyncio.to_thread(submit_triage, core_of(request), model, wanted, asked, **about)


@router.post("/v2/jobs/{id}/mend", status_code=202, openapi_extra=takes(MendOfDiff, {"device": "CPU@bf16"}, True))
async def mend_diff(request: Request, id: str) -> Job:
    """Start a search for the layers to keep in f32, on a stored diff's steps, baseline, tolerance and options."""
    core, asked = core_of(request), await document_of(request, MendOfDiff)
    model, wanted, about = await _follow_up(request, id, asked.device)
    if needs_original(model, wanted):  # this also refuses a wrong id now, so that it does not become a failed job
        wanted = replace(wanted, baseline=REFERENCE)

    def work(control: Control, folder: Path) -> Verdict:
        return stored_mend.mend_into(folder, model.source, wanted, core.disposable, asked.budget, control)

    return await asyncio.to_thread(
        core.jobs.submit, model.name, model.version, asked.device, work, "mend", model_stamp=model.stamp, **about
    )


@router.get("/v2/jobs/{id}/mend", response_model=MendResult)
def get_mend(request: Request, id: str) -> Response:
    """Get a mend's outcome, and the layers that it keeps in f32."""
    with core_of(request).jobs.open_results(id, "mend") as folder:
        return Response((folder / stored_mend.RESULT).read_bytes(), media_type="application/json")


@router.get(
    "/v2/jobs/{id}/mended.zip",
    dependencies=ADMIN,
    response_class=FileResponse,
    responses={200: {"content": {"application/zip": {}}}},
)
def get_mended_model(request: Request, id: str) -> Response:
    """Download the mended model. It has all of the model's weights, so this needs the admin key."""
    with core_of(request).jobs.open_results(id, "mend") as folder:
        if not (archive := folder / stored_mend.ARCHIVE).exists():
            raise NotFoundError(f"job {id!r} wrote no model")
        return FileResponse(archive, media_type="application/zip", filename=stored_mend.ARCHIVE)
