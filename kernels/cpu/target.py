"""The processor that code is generated for. NUMBA_CPU_NAME and NUMBA_CPU_FEATURES choose another."""

from __future__ import annotations

import ctypes
import os
import sys
from dataclasses import dataclass
from functools import cache

import llvmlite.binding as llvm

_ARCH_PRCTL, _REQUEST_PERMISSION, _TILE_DATA = 158, 0x1023, 18


@dataclass(frozen=True)
class Target:
    triple: str
    cpu: str
    features: str

    def has(self, feature: str) -> bool:
        return f"+{feature}" in self.features.split(",")

    @property
    def is_arm(self) -> bool:
        return self.triple.startswith(("aarch64", "arm64"))

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    @property
    def has_byte_products(self) -> bool:
        return self.has("avx512vnni") if self.has_masks else self.has("avx2") and self.has("avxvnni")

    @property
    def has_masks(self) -> bool:
        """Tell whether a masked load or store costs about as much as a plain one."""
        return all(map(self.has, ("avx512f", "avx512bw", "avx512vl")))

    @property
    def lanes(self) -> int:
        """Return how many F32 values a register holds."""
        return 16 if self.has_masks else 8 if self.has("avx2") else 4

    @property
    def registers(self) -> int:
        return 32 if self.has_masks or self.is_arm else 16

    @property
    def native_formats(self) -> tuple[str, ...]:
        return ("f16",) if self.has("f16c") or self.is_arm else ()

    @property
    def instruction_set(self) -> str:
        if self.has_masks and self.has("amx-tile"):
            return "AVX-512 and AMX"
        return {16: "AVX-512", 8: "AVX2"}.get(self.lanes, "NEON" if self.is_arm else "128-bit vectors")


@cache
def host() -> Target:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    triple, cpu, features = llvm.get_process_triple(), os.getenv("NUMBA_CPU_NAME"), os.getenv("NUMBA_CPU_FEATURES")
    if features is None:
        features = "" if cpu == "generic" else _host_features()
    if "+amx-" in features and not _request_tiles():
        features = features.replace("+amx-", "-amx-")
    return Target(triple, cpu or llvm.get_host_cpu_name(), features)


def _request_tiles() -> bool:
    """Ask Linux to let this process use AMX's tile registers, and tell whether it may. Without that they fault."""
    arguments = map(ctypes.c_long, (_ARCH_PRCTL, _REQUEST_PERMISSION, _TILE_DATA))
    return sys.platform == "linux" and ctypes.CDLL(None).syscall(*arguments) == 0


def _host_features() -> str:
    try:
        return str(llvm.get_host_cpu_features().flatten())
    except RuntimeError:  # LLVM cannot ask on every system
        return ""
