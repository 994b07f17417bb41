"""Triton's repository extension, and OpenVINO Model Server's routes for its configuration."""

import asyncio
from typing import Annotated, Any

from fastapi import APIRouter, Request, Response

from twinfer.service.http.routes.common import ADMIN, core_of, document_of, prefilled, takes
from twinfer.service.models import describe
from twinfer.service.models.loading import load_model
from twinfer.service.schemas.models import IndexEntry, IndexRequest, LoadRequest, ModelMetadata

router = APIRouter(tags=["Repository"])


@router.post("/v2/repository/index", openapi_extra=takes(IndexRequest, {"ready": False}))
async def index(request: Request) -> list[IndexEntry]:
    """List every version on disk and whatever is skipped there, with the reason why any is not served."""
    asked = await document_of(request, IndexRequest)
    entries = describe.index(core_of(request).repository)
    return [entry for entry in entries if entry.state == "READY" or not asked.ready]


@router.post("/v2/repository/models/{name:model}/load", dependencies=ADMIN, openapi_extra=takes(LoadRequest, {}))
async def load(name: Annotated[str, prefilled("shift")], request: Request) -> ModelMetadata:
    """Serve a model that was unloaded, or with other options. Files that come with it are stored as new versions."""
    core, parameters = core_of(request), (await document_of(request, LoadRequest)).parameters
    return await load_model(core.repository, core.store, name, parameters.config, parameters.model_extra or {})


@router.post("/v2/repository/models/{name:model}/unload", dependencies=ADMIN)
async def unload(name: str, request: Request) -> dict[str, str]:
    """Stop serving a model and free its memory, until the next load, upload or restart. Its files stay."""
    await core_of(request).repository.unload(name)
    return {"unloaded": name}


@router.get("/v1/config")
async def config_status(request: Request) -> dict[str, Any]:
    """Report the state of every version, as OpenVINO Model Server does."""
    return describe.ovms_status(core_of(request).repository)


@router.post("/v1/config/reload", dependencies=ADMIN, responses={201: {"description": "Something had changed"}})
async def config_reload(request: Request, response: Response) -> dict[str, Any]:
    """Look at config.json and the model folder now, instead of at the next poll. The reply names any mistake."""
    if changes := await core_of(request).repository.poll(impatient=True):
        await asyncio.wait(changes)
        response.status_code = 201
    return await config_status(request)
