"""One call on inputs that are brought in files or generated, with a glance at its outputs."""

import asyncio

from fastapi import APIRouter, Request

from twinfer.runtime.diff import DiffRequest
from twinfer.runtime.diff.generate import generate
from twinfer.runtime.workers import Run
from twinfer.service import documents
from twinfer.service.dataplane.inference import CallOptions, NamedArrays
from twinfer.service.http.routes.common import WhileConnected, core_of, model_route
from twinfer.service.http.tensor_form import INPUT, TensorForm, takes_form
from twinfer.service.models.model import Model
from twinfer.service.results.previews import preview_output
from twinfer.service.schemas.results import Preview, PreviewRequest

router = APIRouter(tags=["Inference"])


@model_route(router, "POST", "/preview", openapi_extra=takes_form(PreviewRequest, {"device": "CPU"}, INPUT))
async def preview(request: Request) -> Preview:
    """Run the model once, generating the inputs that are left out, and give the first values of each output."""
    core, path = core_of(request), request.path_params
    form = await TensorForm.receive(request, core.settings.max_body, INPUT)
    codec = _PreviewCodec(form, await asyncio.to_thread(documents.parse, form.request, PreviewRequest))
    with WhileConnected(request):
        return await core.dataplane.infer(path["name"], path.get("version"), codec)


class _PreviewCodec:
    def __init__(self, form: TensorForm, asked: PreviewRequest) -> None:
        self._form = form
        self._asked = asked
        self._generated: dict[str, list[int]] = {}

    async def read_options(self) -> CallOptions:
        return CallOptions(device=self._asked.device)

    async def read_inputs(self, model: Model) -> NamedArrays:
        return await asyncio.to_thread(self._complete_inputs, model)

    async def write_reply(self, model: Model, run: Run) -> Preview:
        return await asyncio.to_thread(self._describe, model, run)

    def _complete_inputs(self, model: Model) -> NamedArrays:
        signature, settings = model.signature, self._asked.generate
        brought = self._form.read_tensors(INPUT, signature)
        given, shapes = DiffRequest(inputs=brought, shapes=settings.shapes).given(signature)
        if len(given) == len(signature.inputs):
            return brought
        arrays = generate(model.source.read(), given, shapes, settings.seed)
        named = [(spec.name, array) for spec, array in zip(signature.inputs, arrays, strict=True)]
        self._generated = {name: list(array.shape) for n, (name, array) in enumerate(named) if n not in given}
        return named

    def _describe(self, model: Model, run: Run) -> Preview:
        outputs = zip(model.signature.outputs, run.outputs, strict=True)
        return Preview(
            device=run.device,
            fallback_layers=run.fallback_layers,
            generated=self._generated,
            outputs=[preview_output(spec.name, array, model.labels) for spec, array in outputs],
        )
