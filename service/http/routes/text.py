"""OpenAI's API, under /v1 and again under /v3, where OpenVINO Model Server has it."""

import asyncio
import base64
from collections.abc import Callable
from typing import Annotated, Any, TypeVar

from fastapi import APIRouter, Request, Response

from twinfer.runtime.generation.errors import ParameterError
from twinfer.runtime.generation.ports import TextTask
from twinfer.service.dataplane.offload import offload_if_large
from twinfer.service.errors import NotFoundError
from twinfer.service.http import bodies
from twinfer.service.http.completions import ChatCompletion, Completion, TextCompletion, describe_run
from twinfer.service.http.routes.common import Endpoint, WhileConnected, body_of, core_of, prefilled, takes
from twinfer.service.http.routes.event_stream import EventStream
from twinfer.service.schemas import text as schemas

_ERROR = {"model": schemas.TextProblem, "description": "An error in OpenAI's form."}
router = APIRouter(tags=["Text"], responses={"4XX": _ERROR, "5XX": _ERROR})

Asked = TypeVar("Asked", bound=schemas.TextRequest)


def _route(
    path: str, schema: type[schemas.TextRequest] | None = None, **example: Any
) -> Callable[[Endpoint], Endpoint]:
    """Register a route under both prefixes. One with a schema is a POST."""

    def register(endpoint: Endpoint) -> Endpoint:
        for prefix in ("v1", "v3"):
            router.add_api_route(
                f"/{prefix}{path}",
                endpoint,
                methods=["POST" if schema else "GET"],
                operation_id=f"{endpoint.__name__}_{prefix}",
                openapi_extra=takes(schema, example, required=True) if schema else None,
            )
        return endpoint

    return register


async def _read(request: Request, schema: type[Asked]) -> Asked:
    body = await body_of(request)
    return await offload_if_large(len(body), schema.parse, body)


async def _answer(request: Request, completion: Completion) -> Response:
    if completion.request.stream:
        return EventStream(request, completion.stream(), core_of(request).settings.timeout)
    with WhileConnected(request):
        return bodies.reply(await completion.reply())


@_route("/chat/completions", schemas.ChatRequest, model="parrot", messages=[{"role": "user", "content": "Hello!"}])
async def chat(request: Request) -> Response:
    """Generate the assistant's next message. With `stream`, the reply is server-sent events."""
    return await _answer(request, ChatCompletion(core_of(request).text, await _read(request, schemas.ChatRequest)))


@_route("/completions", schemas.CompletionRequest, model="parrot", prompt="Once upon a time")
async def complete(request: Request) -> Response:
    """Continue a text, with no chat template. With `stream`, the reply is server-sent events."""
    asked = await _read(request, schemas.CompletionRequest)
    return await _answer(request, TextCompletion(core_of(request).text, asked))


@_route("/embeddings", schemas.EmbeddingsRequest, model="letter-counts", input=["A cat sleeps."])
async def embed(request: Request) -> Response:
    """Return a vector of unit length for each text."""
    plane = core_of(request).text
    asked = await _read(request, schemas.EmbeddingsRequest)
    texts = schemas.list_texts(asked.input, "input", schemas.MAX_TEXTS)
    with WhileConnected(request):
        async with plane.open(asked.model, TextTask.EMBEDDINGS, asked.device) as call:
            rows = await asyncio.to_thread(lambda: [call.text.encode(text, "input") for text in texts])
            vectors = await plane.embed(call, rows)
            if asked.dimensions not in (None, size := len(vectors[0])):
                raise ParameterError(f"dimensions is {asked.dimensions}, but the model gives only {size}", "dimensions")
    as_text = asked.encoding_format == "base64"
    data = [
        {"object": "embedding", "index": n, "embedding": base64.b64encode(x.tobytes()).decode() if as_text else x}
        for n, x in enumerate(vectors)
    ]
    usage = dict.fromkeys(("prompt_tokens", "total_tokens"), sum(len(row.ids) for row in rows))
    reply = {"object": "list", "model": asked.model, "data": data, "usage": usage, "twinfer": describe_run(call)}
    return await offload_if_large(len(vectors) * size, bodies.reply, reply)


@_route("/rerank", schemas.RerankRequest, model="letter-overlap", query="cat", documents=["A cat.", "Prices rose."])
async def rerank(request: Request) -> Response:
    """Order documents by their relevance to a query, the best first."""
    plane = core_of(request).text
    asked = await _read(request, schemas.RerankRequest)
    texts = [document if isinstance(document, str) else document.text for document in asked.documents]
    with WhileConnected(request):
        async with plane.open(asked.model, TextTask.RERANK, asked.device) as call:
            rows = await asyncio.to_thread(lambda: [call.text.encode((asked.query, x), "documents") for x in texts])
            scores = await plane.score(call, rows)
    results = [
        {"index": n, "relevance_score": scores[n]}
        | ({"document": {"text": texts[n]}} if asked.return_documents else {})
        for n in sorted(range(len(texts)), key=lambda n: -scores[n])[: asked.top_n]
    ]
    usage = {"total_tokens": sum(len(row.ids) for row in rows)}
    return bodies.reply({"model": asked.model, "results": results, "usage": usage, "twinfer": describe_run(call)})


@_route("/models")
async def list_text_models(request: Request) -> Response:
    """List the models that take text."""
    return bodies.reply({"object": "list", "data": await _describe_models(request)})


@_route("/models/{name:path}")
async def describe_text_model(request: Request, name: Annotated[str, prefilled("parrot")]) -> Response:
    """Describe one model that takes text."""
    for model in await _describe_models(request):
        if model["id"] == name:
            return bodies.reply(model)
    raise NotFoundError(f"there is no model {name[:200]!r} that takes text")


async def _describe_models(request: Request) -> list[dict[str, Any]]:
    return [
        {"id": model.name, "object": "model", "created": model.created, "owned_by": "twinfer", "task": model.task.value}
        for model in await core_of(request).text.list_models()
    ]
