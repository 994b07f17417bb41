"""The released import path of what `twinfer.runtime.lowering.builder` defines."""

from twinfer.runtime.lowering.builder import Builder, placed

__all__ = ["Builder", "placed"]
