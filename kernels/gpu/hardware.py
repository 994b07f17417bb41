"""What code generation needs to know about a device."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Hardware:
    emulated: bool
    """A CPU or a simulator. Builds cost more than tuning gains, so each kernel gets one variant."""
    compute_units: int
    local_bytes: int
    largest_group: int
    has_f64: bool
    has_tensor_cores: bool
    """NVIDIA's, from Ampere on, reached through inline PTX."""
