"""`run_each` and its outcomes as plain tuples. Pickle looks every class up by its name, at each end of each trip."""

from __future__ import annotations

import pickle
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from twinfer.runtime.devices.catalog import DeviceId
from twinfer.runtime.errors import TwinferError
from twinfer.runtime.workers.host import Calls, ModelSource, Run

METHOD = "run_each"
_REMEMBERED_TARGETS = 256


def pack_calls(device: DeviceId, model: ModelSource, calls: Calls) -> tuple[Any, ...]:
    return _packed_target(device, model), [(_pack(inputs), step) for inputs, step in calls]


def unpack_calls(target: bytes, calls: Sequence[Any]) -> tuple[DeviceId, ModelSource, Calls]:
    return *_unpacked_target(target), [(_unpack(inputs), step) for inputs, step in calls]


def pack_outcomes(outcomes: Sequence[Run | TwinferError]) -> list[Any]:
    return [(run[0], _pack(run[1]), *run[2:]) if isinstance(run, Run) else run for run in outcomes]


def unpack_outcomes(outcomes: Sequence[Any]) -> list[Run | TwinferError]:
    return [Run(run[0], _unpack(run[1]), *run[2:]) if isinstance(run, tuple) else run for run in outcomes]


@lru_cache(_REMEMBERED_TARGETS)
def _packed_target(device: DeviceId, model: ModelSource) -> bytes:
    return pickle.dumps((device, model))


@lru_cache(_REMEMBERED_TARGETS)
def _unpacked_target(packed: bytes) -> tuple[DeviceId, ModelSource]:
    device, model = pickle.loads(packed)
    return device, model


def _pack(arrays: Sequence[np.ndarray]) -> list[Any]:
    return [(x.shape, x.dtype.char, pickle.PickleBuffer(x.data)) if _is_plain(x) else x for x in arrays]


def _is_plain(array: np.ndarray) -> bool:
    return array.dtype.isbuiltin == 1 and array.dtype.kind in "biuf" and array.flags.c_contiguous and array.size > 0


def _unpack(arrays: Sequence[Any]) -> list[np.ndarray]:
    return [np.ndarray(*x) if isinstance(x, tuple) else x for x in arrays]
