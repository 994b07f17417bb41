"""Uploading, describing and deleting models."""

from typing import Annotated, Any

from fastapi import APIRouter, Request

from twinfer.service.http import bodies, upload_form
from twinfer.service.http.routes.common import ADMIN, MODEL, VERSION, core_of, model_of, model_route, prefilled
from twinfer.service.models import describe
from twinfer.service.schemas.models import ModelList, ModelMetadata, ModelReady, ModelSummary

router = APIRouter(tags=["Models"])

_PARTS = {
    "xml": "The model, an IR of version 10 or 11",
    "bin": "Its weights, if it has any",
    "zip": "Both in one archive, in place of the two",
    "onnx": "An ONNX model, in place of the IR. It is converted, and kept",
    "data": "A file of that model's external data, under its own name. Repeat it",
    "config": "Options for this version, in JSON",
    "labels": "Class names, one to a line",
}
_FORM = {
    "type": "object",
    "properties": {part: {"type": "string", "format": "binary", "description": text} for part, text in _PARTS.items()},
}


@router.get("/v2/models")
async def list_models(request: Request) -> ModelList:
    """List the models that can be called."""
    repository = core_of(request).repository
    names = sorted(name for name, entry in repository.entries.items() if entry.served)
    return ModelList(models=[ModelSummary(name=name, versions=repository.versions(name)) for name in names])


@router.post(
    MODEL + "/versions",
    status_code=201,
    dependencies=ADMIN,
    openapi_extra={"requestBody": {"required": True, "content": {"multipart/form-data": {"schema": _FORM}}}},
)
async def upload(name: Annotated[str, prefilled("mine")], request: Request) -> ModelMetadata:
    """Add the model's next version. It is checked first, and safe on disk by the time of the reply."""
    core = core_of(request)
    limit = core.settings.max_upload
    core.store.folder(name)  # refuses a bad name before the body is read
    with core.store.staged() as folder:
        body = bodies.chunks(request, limit, "--max-upload")
        warnings = await upload_form.receive(body, request.headers.get("content-type", ""), folder, limit)
        model = await core.repository.add(await core.repository.check(name, folder))
    metadata = describe.metadata(model, core.repository.versions(name))
    metadata.warnings += warnings
    if fault := core.repository.fault(name, model.version):
        metadata.warnings.append(f"it is stored, but not served: {fault}")
    return metadata


@router.get("/v2/models/stats")
async def all_statistics(request: Request) -> dict[str, Any]:
    """Give Triton's statistics for every version that has been read."""
    return {"model_stats": list(map(describe.triton_statistics, core_of(request).repository.models()))}


@model_route(router, "GET", "")
async def model_metadata(request: Request) -> ModelMetadata:
    """Describe the model, with its inputs and outputs in its own order."""
    model = await model_of(request)
    return describe.metadata(model, core_of(request).repository.versions(model.name))


@router.delete(MODEL, dependencies=ADMIN)
async def delete(name: str, request: Request) -> dict[str, str]:
    """Remove every version from the disk, and free the model's memory."""
    await core_of(request).repository.delete(name)
    return {"deleted": name}


@router.delete(VERSION, dependencies=ADMIN)
async def delete_version(name: str, version: str, request: Request) -> dict[str, str]:
    """Remove one version from the disk, whether it is served or not. The newest of the others takes over."""
    await core_of(request).repository.delete_version(name, version)
    return {"deleted": name, "version": version}


@model_route(router, "GET", "/ready")
async def model_ready(request: Request) -> ModelReady:
    """Answer 200 if the model can be called, 404 for one that is not there, and 503 for one that cannot be read."""
    return ModelReady(name=(await model_of(request)).name)


@model_route(router, "GET", "/config")
async def model_config(request: Request) -> dict[str, Any]:
    """Describe the model in the form of Triton's model configuration."""
    return describe.triton_config(await model_of(request))


@model_route(router, "GET", "/stats")
async def model_statistics(request: Request) -> dict[str, Any]:
    """Give Triton's statistics for one version, or for all that have been read."""
    models = [await model_of(request)]
    if "version" not in request.path_params:
        models = [model for model in core_of(request).repository.models() if model.name == models[0].name]
    return {"model_stats": list(map(describe.triton_statistics, models))}
