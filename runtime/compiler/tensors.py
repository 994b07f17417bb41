"""The released import path of what `twinfer.runtime.lowering.tensors` defines."""

from twinfer.runtime.lowering.tensors import Index, Tensor, Write

__all__ = ["Index", "Tensor", "Write"]
