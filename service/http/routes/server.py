"""The server itself: health, metadata, devices and metrics."""

import asyncio
from dataclasses import asdict

from fastapi import APIRouter, Request, Response
from fastapi.responses import PlainTextResponse
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4

from twinfer.service.dataplane.metadata import describe_server
from twinfer.service.errors import ForbiddenError, UnavailableError
from twinfer.service.http import bodies
from twinfer.service.http.routes.common import core_of
from twinfer.service.schemas.models import Access, Device, Devices, Health, ServerMetadata

router = APIRouter(tags=["Server"])


@router.get("/v2/health/live")
async def live(request: Request) -> Health:
    """This answers as long as the process does. It needs no key."""
    return Health(ready=core_of(request).ready)


@router.get("/v2/health/ready")
async def ready(request: Request) -> Health:
    """This is a 503 until the models that were there at the start have been read. It needs no key."""
    if not core_of(request).ready:
        raise UnavailableError("the server is still reading its models")
    return Health(ready=True)


@router.get("/v2")
async def server_metadata() -> ServerMetadata:
    return describe_server()


@router.get("/v2/access")
async def access(request: Request) -> Access:
    """Say what this key may do and send, so that a client can know before it sends a large file."""
    core = core_of(request)
    try:
        core.keys.require_admin(request.scope[bodies.HEADERS])
        is_admin = True
    except ForbiddenError:
        is_admin = False
    return Access(admin=is_admin, max_upload=core.settings.max_upload, max_body=core.settings.max_body)


@router.get("/v2/devices")
async def devices(request: Request) -> Devices:
    """List the devices that a call can name, and what to install for those that are missing."""
    listing = await asyncio.to_thread(core_of(request).serving.devices)
    return Devices(devices=[Device(**asdict(info)) for info in listing.devices], unavailable=listing.unavailable)


@router.get("/metrics", response_class=PlainTextResponse)
async def metrics(request: Request) -> Response:
    """Return the metrics in Prometheus's text format."""
    return Response(core_of(request).metrics.exposition(), media_type=CONTENT_TYPE_PLAIN_0_0_4)
