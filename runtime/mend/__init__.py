"""From a model that f16 or bf16 ruins to one that keeps a few layers in f32, proved on the device."""

from twinfer.runtime.mend.result import MendResult
from twinfer.runtime.mend.run import mend

__all__ = ["MendResult", "mend"]
