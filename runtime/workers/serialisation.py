"""Requests and results as plain tuples, as pickle would look every class up by its name at each end of each call."""

from __future__ import annotations

import pickle
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from twinfer.runtime.devices.base import Progress
from twinfer.runtime.devices.catalog import DeviceId
from twinfer.runtime.workers.arena import Arena
from twinfer.runtime.workers.messages import Call, Request, Run
from twinfer.runtime.workers.sources import ModelSource

_CACHED_MODELS = 256
_WORTH_LOCATING = 16 << 10
"""A smaller tensor is copied sooner than it is found in the arena."""


def pack_request(request: Request, arena: Arena | None) -> tuple[Any, ...]:
    """Return what `unpack_request` takes. Deadlines cross as they are, since a machine has one monotonic clock."""
    model = _pack_model(request.device, request.model)
    calls = [(_pack_arrays(call.inputs, arena), call.deadline, call.step, call.poll) for call in request.calls]
    return request.method, request.deadline, model, request.arguments, calls, request.streams, bool(request.progress)


def unpack_request(packed: Sequence[Any], progress: Progress, arena: Arena | None) -> Request:
    """Return the request, with `progress` if its sender wants to hear of any."""
    method, deadline, model, arguments, calls, streams, wants_progress = packed
    calls = [Call(_unpack_arrays(inputs, arena), due, step, poll=poll) for inputs, due, step, poll in calls]
    device, source = _unpack_model(model)
    return Request(method, deadline, device, source, arguments, calls, streams, progress if wants_progress else None)


def pack_result(request: Request, result: Any) -> Any:
    if not request.calls:
        return result
    return [(run[0], _pack_arrays(run[1]), *run[2:]) if isinstance(run, Run) else run for run in result]


def unpack_result(request: Request, packed: Any) -> Any:
    if not request.calls:
        return packed
    return [Run(run[0], _unpack_arrays(run[1]), *run[2:]) if isinstance(run, tuple) else run for run in packed]


@lru_cache(_CACHED_MODELS)
def _pack_model(device: DeviceId | None, model: ModelSource | None) -> bytes:
    return pickle.dumps((device, model))


@lru_cache(_CACHED_MODELS)
def _unpack_model(packed: bytes) -> tuple[DeviceId | None, ModelSource | None]:
    device, model = pickle.loads(packed)
    return device, model


def _pack_arrays(arrays: Sequence[np.ndarray], arena: Arena | None = None) -> list[Any]:
    """Give each plain array as its shape, its type, and its bytes or else their offset in the arena."""
    packed: list[Any] = []
    for x in arrays:
        dtype = x.dtype
        if dtype.isbuiltin == 1 and dtype.kind in "biuf" and x.flags.c_contiguous and x.size:
            offset = arena.locate(x.data) if arena and x.nbytes > _WORTH_LOCATING else None
            packed.append((x.shape, dtype.char, pickle.PickleBuffer(x.data) if offset is None else offset))
        else:
            packed.append(x)
    return packed


def _unpack_arrays(packed: Sequence[Any], arena: Arena | None = None) -> list[np.ndarray]:
    arrays = []
    for x in packed:
        if not isinstance(x, tuple):
            arrays.append(x)
        elif arena and isinstance(x[2], int):
            arrays.append(np.ndarray(x[0], x[1], arena.memory, x[2]))
        else:
            arrays.append(np.ndarray(*x))
    return arrays
