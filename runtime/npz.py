"""Tensors of every element type in a file that plain NumPy reads."""

import zipfile
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from twinfer.runtime.dtypes import DType


def save(path: Path, tensors: Mapping[str, np.ndarray]) -> None:
    """Not `np.savez`, which takes the names as keywords and reserves some."""
    with zipfile.ZipFile(path, "w") as archive:
        for name, array in tensors.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as file:
                np.save(file, storable(array), allow_pickle=False)


def storable(array: np.ndarray) -> np.ndarray:
    """NumPy's files have no bf16 or f8, and f32 holds those exactly."""
    dtype = DType.of(array)
    if dtype is DType.string:
        return array.astype(bytes)
    return array.astype(np.float32) if dtype.is_float and dtype not in (DType.f16, DType.f64) else array
