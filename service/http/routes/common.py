"""What routes share: reading bodies, noticing that a client has left, and describing themselves."""

import asyncio
import time
from collections.abc import Callable
from typing import Any, TypeVar

from fastapi import APIRouter, Depends, Path, Request
from pydantic import BaseModel
from starlette.convertors import Convertor, register_url_convertor
from starlette.requests import ClientDisconnect

from twinfer.runtime.timers import get_timers
from twinfer.service import documents
from twinfer.service.core import Core
from twinfer.service.dataplane.offload import offload_if_large
from twinfer.service.http import bodies
from twinfer.service.models.model import Model


class _ModelName(Convertor[str]):
    """A model's name in a path. It may hold slashes, as org/net does, but not before a word that routes use."""

    regex = r"[^/]+(?:/(?!(?:versions|infer|ready|config|stats|diffs?|triage|load|unload)(?:/|$))[^/]+)*"

    def convert(self, value: str) -> str:
        return value

    def to_string(self, value: str) -> str:
        return value


register_url_convertor("model", _ModelName())
MODEL = "/v2/models/{name:model}"
VERSION = MODEL + "/versions/{version}"
_EXAMPLES = {"name": "shift", "version": "1"}

_WATCH_AFTER = 0.05
"""Most calls are over sooner, and are spared the cost of a task that watches their connection."""

Endpoint = TypeVar("Endpoint", bound=Callable[..., Any])


def model_route(router: APIRouter, method: str, tail: str, **options: Any) -> Callable[[Endpoint], Endpoint]:
    """Register a route under a model, and again under its versions. The endpoint finds which with `model_of`."""

    def register(endpoint: Endpoint) -> Endpoint:
        for path, names in ((MODEL, ["name"]), (VERSION, ["name", "version"])):
            parameters = [
                {"name": name, "in": "path", "required": True, "schema": {"type": "string"}, "example": _EXAMPLES[name]}
                for name in names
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
    """Return the `openapi_extra` of a route that reads its own JSON body."""
    described = schema.model_json_schema(ref_template="#/components/schemas/{model}")
    content = {"application/json": {"schema": described, "example": example}}
    return {"requestBody": {"required": required, "content": content}}


def prefilled(example: str) -> Any:
    """Return the annotation of a path parameter that the OpenAPI page fills in."""
    return Path(openapi_examples={example: {"value": example}})


def core_of(request: Request) -> Core:
    core: Core = request.scope["app"].core
    return core


async def _require_admin(request: Request) -> None:
    core_of(request).keys.require_admin(request.scope[bodies.HEADERS])


ADMIN = [Depends(_require_admin)]
"""Every route that changes what is served has these dependencies."""


async def model_of(request: Request) -> Model:
    return await core_of(request).repository.get(request.path_params["name"], request.path_params.get("version"))


async def body_of(request: Request) -> bodies.Body:
    return await bodies.read(request, core_of(request).settings.max_body)


def json_length_of(request: Request) -> str | None:
    return bodies.json_length(request.scope[bodies.HEADERS])


async def document_of(request: Request, schema: type[documents.Schema]) -> documents.Schema:
    body = await body_of(request)
    return await offload_if_large(len(body), documents.parse, body, schema)


class WhileConnected:
    """This context manager cancels the block's work if the client leaves. The body must have been read."""

    _watcher: asyncio.Task[None] | None = None
    _left = False

    def __init__(self, request: Request) -> None:
        self._request = request

    def __enter__(self) -> None:
        loop = asyncio.get_running_loop()
        task = asyncio.current_task(loop)
        assert task is not None
        self._task, self._timers = task, get_timers(loop)
        self._timers.set(self._start_watching, time.monotonic() + _WATCH_AFTER)

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._timers.cancel(self._start_watching)
        if self._watcher:
            self._watcher.cancel()
        if self._left and not self._task.uncancel() and kind is asyncio.CancelledError:
            raise ClientDisconnect from None

    def _start_watching(self) -> None:
        self._watcher = asyncio.create_task(self._watch())

    async def _watch(self) -> None:
        await self._request.receive()  # after the body, the only message is the disconnection
        self._left = self._task.cancel()
