"""What routes share: reading bodies, noticing that a client has left, and describing themselves."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

from fastapi import APIRouter, Depends, Request
from pydantic import BaseModel
from starlette.requests import ClientDisconnect

from twinfer.service.access import require_admin
from twinfer.service.core import core_of
from twinfer.service.models.model import Model
from twinfer.service.wire import bodies, documents

ADMIN = [Depends(require_admin)]
MODEL = "/v2/models/{name}"
VERSION = MODEL + "/versions/{version}"

_WATCH_AFTER = 0.05
"""Most calls are over sooner, and are spared the cost of a task that watches their connection."""

Result = TypeVar("Result")
Endpoint = TypeVar("Endpoint", bound=Callable[..., Any])


def model_route(router: APIRouter, method: str, tail: str, **options: Any) -> Callable[[Endpoint], Endpoint]:
    """A route under a model, and the same under one of its versions. The endpoint finds which with `model_of`."""

    def register(endpoint: Endpoint) -> Endpoint:
        for path, names in ((MODEL, ["name"]), (VERSION, ["name", "version"])):
            parameters = [
                {"name": name, "in": "path", "required": True, "schema": {"type": "string"}} for name in names
            ]
            described = {
                **options,
                "operation_id": endpoint.__name__ + ("_of_version" if path == VERSION else ""),
                "openapi_extra": {**options.get("openapi_extra", {}), "parameters": parameters},
            }
            router.add_api_route(path + tail, endpoint, methods=[method], **described)
        return endpoint

    return register


def takes(schema: type[BaseModel], example: dict[str, Any], required: bool = False) -> dict[str, Any]:
    """The `openapi_extra` of a route that reads its own JSON body."""
    described = schema.model_json_schema(ref_template="#/components/schemas/{model}")
    content = {"application/json": {"schema": described, "example": example}}
    return {"requestBody": {"required": required, "content": content}}


async def model_of(request: Request) -> Model:
    return await core_of(request).repository.get(request.path_params["name"], request.path_params.get("version"))


async def body_of(request: Request) -> bytes:
    return await bodies.read(request, core_of(request).settings.max_body)


async def document_of(request: Request, schema: type[documents.Schema]) -> documents.Schema:
    body = await body_of(request)
    return await bodies.in_proportion(len(body), documents.parse, body, schema)


async def while_connected(request: Request, work: Awaitable[Result]) -> Result:
    """Cancel the work if the client leaves. The body must have been read."""
    watchers: list[asyncio.Task[None]] = []

    async def watch() -> None:
        await request.receive()  # after the body, the only message is the disconnection
        scope.reschedule(0)

    timer = asyncio.get_running_loop().call_later(_WATCH_AFTER, lambda: watchers.append(asyncio.create_task(watch())))
    try:
        async with asyncio.timeout(None) as scope:
            return await work
    except TimeoutError:
        raise ClientDisconnect from None
    finally:
        timer.cancel()
        for watcher in watchers:
            watcher.cancel()
