"""Which decoding and encoding runs on the event loop, and which in a thread."""

import asyncio
from collections.abc import Callable
from typing import Any, TypeVar

INLINE_EFFORT = 1 << 16
"""Work below this effort stays on the event loop. Effort is counted in bytes of JSON that would take as long."""
BINARY_SPEEDUP = 32
"""A tensor's raw bytes are handled about this many times faster than JSON."""

Result = TypeVar("Result")


async def offload_if_large(effort: int, work: Callable[..., Result], *arguments: Any) -> Result:
    """Run large work in a thread, so that other calls are answered. For small work, the hop would cost more."""
    return work(*arguments) if effort < INLINE_EFFORT else await asyncio.to_thread(work, *arguments)
