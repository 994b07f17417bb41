"""Comparing devices."""

from fastapi import APIRouter, Request, Response

from twinfer.service.core import core_of
from twinfer.service.routes.common import body_of, model_of, model_route, takes, while_connected
from twinfer.service.schemas.diff import DiffReply, DiffRequest
from twinfer.service.wire.bodies import JSON_LENGTH

router = APIRouter(tags=["Diff"])


@model_route(
    router,
    "POST",
    "/diff",
    response_model=DiffReply,
    responses={200: {"content": {"application/octet-stream": {}}}},
    openapi_extra=takes(DiffRequest, {"devices": ["CPU", "GPU"]}),
)
async def diff(request: Request) -> Response:
    """Run the model on several devices, and compare each with a baseline. The reply is 200 whatever they did."""
    body, model = await body_of(request), await model_of(request)
    return await while_connected(
        request, core_of(request).diffing.answer(model, body, request.headers.get(JSON_LENGTH))
    )
