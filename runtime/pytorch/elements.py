"""PyTorch's element types and tensors as IR holds them. A complex tensor gains a last axis of its two parts."""

from __future__ import annotations

import numpy as np
import torch

from twinfer.runtime.dtypes import DType
from twinfer.runtime.errors import UnsupportedError

_TYPES = {
    torch.bool: DType.boolean,
    torch.float32: DType.f32,
    torch.float64: DType.f64,
    torch.float16: DType.f16,
    torch.bfloat16: DType.bf16,
    torch.float8_e4m3fn: DType.f8e4m3,
    torch.float8_e5m2: DType.f8e5m2,
    torch.int8: DType.i8,
    torch.int16: DType.i16,
    torch.int32: DType.i32,
    torch.int64: DType.i64,
    torch.uint8: DType.u8,
    torch.uint16: DType.u16,
    torch.uint32: DType.u32,
    torch.uint64: DType.u64,
}


def get_element_type(dtype: torch.dtype) -> DType:
    """Return the type of a tensor's elements, or of their parts if they are complex."""
    if dtype.to_real() not in _TYPES:
        raise UnsupportedError(f"IR has no element type for {dtype}")
    return _TYPES[dtype.to_real()]


def to_array(tensor: torch.Tensor) -> np.ndarray:
    """Return a tensor's values, in its own memory where that is possible."""
    plain = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous()
    holder = get_element_type(plain.dtype).numpy
    shape = (*plain.shape, 2) if plain.is_complex() else plain.shape
    if not plain.numel():
        return np.empty(shape, holder)
    return plain.as_strided((plain.numel(),), (1,)).view(torch.uint8).numpy().view(holder).reshape(shape)


def to_tensor(array: np.ndarray, dtype: torch.dtype) -> torch.Tensor:
    shape = array.shape[:-1] if dtype.is_complex else array.shape
    if not array.size:
        return torch.empty(shape, dtype=dtype)
    flat = np.require(array, requirements=["C", "W"]).reshape(-1).view(np.uint8)
    return torch.from_numpy(flat).view(dtype).reshape(shape).detach()
