"""Triton's repository extension, and OpenVINO Model Server's routes for its configuration."""

import asyncio
import contextlib
from typing import Any

from fastapi import APIRouter, Request, Response

from twinfer.runtime.errors import ModelError
from twinfer.service import documents
from twinfer.service.http.routes.common import ADMIN, core_of, document_of, takes
from twinfer.service.models import describe, uploads
from twinfer.service.models.options import Options
from twinfer.service.schemas.models import IndexEntry, IndexRequest, LoadRequest, ModelMetadata

router = APIRouter(tags=["Repository"])


@router.post("/v2/repository/index", openapi_extra=takes(IndexRequest, {"ready": False}))
async def index(request: Request) -> list[IndexEntry]:
    """List every version on disk and whatever is skipped there, with the reason why any is not served."""
    asked = await document_of(request, IndexRequest)
    entries = describe.index(core_of(request).repository)
    return [entry for entry in entries if entry.state == "READY" or not asked.ready]


@router.post("/v2/repository/models/{name:model}/load", dependencies=ADMIN, openapi_extra=takes(LoadRequest, {}))
async def load(name: str, request: Request) -> ModelMetadata:
    """Serve a model that was unloaded, or with other options. Files that come with it are stored as new versions."""
    core, parameters = core_of(request), (await document_of(request, LoadRequest)).parameters
    config = parameters.config.encode(errors="replace") if parameters.config else None
    options = Options.validate_new(documents.load(config, "the config"), "the config") if config else None
    versions = uploads.inline_versions(parameters.model_extra or {})
    warnings = await _store_all(request, name, versions, config)
    await core.repository.load(name, None if versions else options)
    metadata = describe.metadata(await core.repository.get(name), core.repository.versions(name))
    metadata.warnings += warnings
    return metadata


async def _store_all(request: Request, name: str, versions: uploads.InlineVersions, config: bytes | None) -> list[str]:
    """Store the versions and return warnings. All are checked first, so that a refusal changes nothing."""
    core = core_of(request)
    warnings: list[str] = []
    with contextlib.ExitStack() as stack:
        folders = {number: stack.enter_context(core.store.staged()) for number in versions}
        for number, folder in folders.items():
            warnings += await asyncio.to_thread(uploads.write_inline, versions[number], config, folder)
        checked = [await core.repository.check(name, folder) for folder in folders.values()]
        for number, model in zip(versions, checked, strict=True):
            stored = await core.repository.add(model, at_least=number)
            if fault := core.repository.fault(name, stored.version):
                raise ModelError(f"version {stored.version} of {name!r} is stored, but not served: {fault}")
    return warnings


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
