"""Asking a worker from a coroutine."""

import asyncio


async def ask_on_loop(worker, request):
    answer = asyncio.get_running_loop().create_future()
    worker.ask_on_loop(request, answer.set_result)
    assert not answer.done(), "the outcome must come from the event loop, or a queue of failures would recurse"
    if isinstance(outcome := await answer, Exception):
        raise outcome
    return outcome
