"""What code generation needs to know about a device."""

from dataclasses import dataclass
from typing import Literal

Language = Literal["opencl", "cuda"]


@dataclass(frozen=True)
class Hardware:
    emulated: bool
    """The device is a CPU or a simulator. Builds cost more than tuning gains, so each kernel gets one variant."""
    compute_units: int
    """This counts the units that run whole work-groups: NVIDIA's multiprocessors, or Intel's subslices."""
    local_bytes: int
    largest_group: int
    parameter_bytes: int
    """A kernel's arguments may take this many bytes in all."""
    has_f64: bool
    has_ptx: bool = False
    """The device is NVIDIA's, from Ampere on. Inline PTX reaches its tensor cores, asynchronous copies and shuffles."""
    has_few_registers: bool = False
    """A work item has at most 128 registers, as on Intel's GPUs, where NVIDIA's has 255."""
    language: Language = "opencl"
    has_wgmma: bool = False
    """Four warps can multiply straight from local memory, as Hopper's do."""
    overlaps_launches: bool = False
    """A kernel may start before the one ahead of it has ended, so it must wait before it touches any but constants."""
