"""Running a model."""

from fastapi import APIRouter, Request, Response

from twinfer.service.http import bodies
from twinfer.service.http.codec import HttpCodec
from twinfer.service.http.routes.common import WhileConnected, core_of, model_route, takes
from twinfer.service.schemas.inference import InferReply, InferRequest

router = APIRouter(tags=["Inference"])

_EXAMPLE = {
    "inputs": [
        {"name": "x", "datatype": "UINT64", "shape": [2], "data": [1, 255]},
        {"name": "bits", "datatype": "UINT64", "shape": [2], "data": [40, 56]},
    ],
    "parameters": {"device": "CPU"},
}


@model_route(
    router,
    "POST",
    "/infer",
    response_model=InferReply,
    responses={200: {"content": {"application/octet-stream": {}}}},
    openapi_extra=takes(InferRequest, _EXAMPLE, required=True),
)
async def infer(request: Request) -> Response:
    """Run the model on one device. The example suits the example model `shift`.

    Tensors may also follow the JSON as bytes, both ways. The header `Inference-Header-Content-Length`
    then gives the JSON's length, and each tensor's `parameters.binary_data_size` its own.
    """
    core = core_of(request)
    path = request.scope["path_params"]
    codec = HttpCodec(await bodies.read(request, core.settings.max_body), request.scope[bodies.HEADERS])
    with WhileConnected(request):
        return await core.dataplane.infer(path["name"], path.get("version"), codec)
