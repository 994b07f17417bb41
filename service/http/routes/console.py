"""The console and the OpenAPI page. They hold no data, so they need no key."""

from fastapi import APIRouter, Request, Response
from fastapi.responses import FileResponse, HTMLResponse

from twinfer.service.console import assets
from twinfer.service.errors import NotFoundError

router = APIRouter(include_in_schema=False)

_HEADERS = {
    "content-security-policy": assets.policy("'self'", "'self'") + "; frame-ancestors 'none'",
    "referrer-policy": "no-referrer",
    "cache-control": "no-cache",
}
_HEAD = '<link rel="stylesheet" href="console/console.css"><script type="module" src="console/main.js"></script>'


@router.get("/")
def console() -> Response:
    return HTMLResponse(assets.page(_HEAD), headers=_HEADERS)


@router.get("/docs")
def openapi_page() -> Response:
    return FileResponse(assets.STATIC / "docs.html", headers=_HEADERS)


@router.get("/console/{name}")
def console_file(request: Request, name: str) -> Response:
    if (file := assets.files().get(name)) is None:
        raise NotFoundError(f"the console has no file {name[:100]!r}")
    reply = FileResponse(file, headers=_HEADERS, stat_result=file.stat())
    if request.headers.get("if-none-match") == reply.headers["etag"]:
        return Response(status_code=304)
    return reply
