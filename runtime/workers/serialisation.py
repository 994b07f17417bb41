"""Requests and results as plain tuples, as pickle would look every class up by its name at each end of each call."""

from __future__ import annotations

import pickle
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from twinfer.runtime.devices.base import Progress
from twinfer.runtime.devices.catalog import DeviceId
from twinfer.runtime.workers.messages import Call, Request, Run
from twinfer.runtime.workers.sources import ModelSource

_CACHED_MODELS = 256


def pack_request(request: Request) -> tuple[Any, ...]:
    """Return what `unpack_request` takes. Deadlines cross as they are, since a machine has one monotonic clock."""
    model = _pack_model(request.device, request.model)
    calls = [(_pack_arrays(call.inputs), call.deadline, call.step, call.poll) for call in request.calls]
    return request.method, request.deadline, model, request.arguments, calls, request.streams, bool(request.progress)


def unpack_request(packed: Sequence[Any], progress: Progress) -> Request:
    """Return the request, with `progress` if its sender wants to hear of any."""
    method, deadline, model, arguments, calls, streams, wants_progress = packed
    calls = [Call(_unpack_arrays(inputs), due, step, poll=poll) for inputs, due, step, poll in calls]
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


def _pack_arrays(arrays: Sequence[np.ndarray]) -> list[Any]:
    return [(x.shape, x.dtype.char, pickle.PickleBuffer(x.data)) if _is_plain(x) else x for x in arrays]


def _is_plain(array: np.ndarray) -> bool:
    return array.dtype.isbuiltin == 1 and array.dtype.kind in "biuf" and array.flags.c_contiguous and array.size > 0


def _unpack_arrays(arrays: Sequence[Any]) -> list[np.ndarray]:
    return [np.ndarray(*x) if isinstance(x, tuple) else x for x in arrays]
