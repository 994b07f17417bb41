"""Comparing devices."""

from fastapi import APIRouter, Request, Response

from twinfer.service.http.routes.common import (
    WhileConnected,
    body_of,
    json_length_of,
    model_of,
    model_route,
    takes,
)
from twinfer.service.schemas.diff import DiffReply, DiffRequest

router = APIRouter(tags=["Diff"])


@model_route(
    router,
    "POST",
    "/diff",
    response_model=DiffReply,
    responses={200: {"content": {"application/octet-stream": {}}}},
    openapi_extra=takes(DiffRequest, {"devices": ["CPU"]}),
)
async def diff(request: Request) -> Response:
    """Run the model on several devices, and compare each with a baseline. The reply is 200 whatever they did."""
    body, model = await body_of(request), await model_of(request)
    with WhileConnected(request):
        return await request.app.diffing.answer(model, body, json_length_of(request))
