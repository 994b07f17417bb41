"""ModelStreamInfer: a stream's requests run side by side, and are answered in their order."""

import asyncio
import time
from collections.abc import Coroutine
from typing import Any

import grpc
from grpc.aio import ServicerContext

from twinfer.runtime.errors import InputError
from twinfer.service.dataplane.inference import DataPlane
from twinfer.service.errors import UnavailableError
from twinfer.service.grpc.codec import GrpcCodec, ParsedRequest, encode_stream_error, parse_request
from twinfer.service.grpc.edge import Edge, describe_failure

MAX_UNANSWERED = 64
"""A stream reads no further while so many of its requests are unanswered, and so flow control holds up its client."""
_METHOD = "ModelStreamInfer.request"


class InferenceStream:
    def __init__(self, context: ServicerContext, dataplane: DataPlane, edge: Edge, window: int) -> None:
        self._context = context
        self._dataplane = dataplane
        self._edge = edge
        self._window = asyncio.Semaphore(window)
        self._answers: asyncio.Queue[asyncio.Task[bytes] | None] = asyncio.Queue()
        self._last_steps: dict[tuple[str, object], asyncio.Task[bytes]] = {}
        self._reader = asyncio.create_task(self._read_requests())
        self._reader.add_done_callback(lambda _: self._answers.put_nowait(None))

    async def serve(self) -> None:
        """Write the responses until the requests end. Cancelling this cancels every unanswered request."""
        try:
            while answer := await self._answers.get():
                await self._write(await answer)
                self._window.release()
            if self._reader.cancelled():
                raise UnavailableError("the server is stopping; the requests that have no response were not run")
            self._reader.result()
        finally:
            self._reader.cancel()
            while not self._answers.empty():
                if answer := self._answers.get_nowait():
                    answer.cancel()

    def stop_reading(self) -> None:
        """End the stream once the requests that have been read are answered."""
        self._reader.cancel()

    async def _write(self, response: bytes) -> None:
        try:
            await self._context.write(response)
        except grpc.aio.InternalError:  # grpcio's word for a caller who has left
            raise asyncio.CancelledError from None

    async def _read_requests(self) -> None:
        while await self._window.acquire() and (data := await self._context.read()) is not grpc.aio.EOF:
            started = time.perf_counter()
            try:
                request = await parse_request(data)
            except InputError as error:
                self._enqueue(self._refuse(None, error, started))
            else:
                self._start(request, started)

    def _start(self, request: ParsedRequest, started: float) -> None:
        """Start a request, which waits for the step before it if it is of a sequence."""
        sequence_id = request.header.parameters.get("sequence_id")
        key = request.header.model_name, sequence_id
        answer = self._enqueue(self._answer(request, self._last_steps.get(key), started))
        if sequence_id:
            self._last_steps[key] = answer
            answer.add_done_callback(lambda _: self._last_steps.get(key) is answer and self._last_steps.pop(key))

    def _enqueue(self, work: Coroutine[Any, Any, bytes]) -> asyncio.Task[bytes]:
        answer = asyncio.create_task(work)
        self._answers.put_nowait(answer)
        return answer

    async def _answer(self, request: ParsedRequest, step_before: asyncio.Task[bytes] | None, started: float) -> bytes:
        if step_before:
            await step_before
        codec = GrpcCodec(request, self._context.time_remaining(), is_streamed=True)
        try:
            response = await self._dataplane.infer(request.header.model_name, request.header.model_version, codec)
        except Exception as error:
            return await self._refuse(request, error, started)
        self._edge.record(_METHOD, started, None)
        return response

    async def _refuse(self, request: ParsedRequest | None, error: Exception, started: float) -> bytes:
        failure = describe_failure(error)
        self._edge.record(_METHOD, started, failure)
        return encode_stream_error(request, failure.status.name, failure.message)
