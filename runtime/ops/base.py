"""The released import path of what `twinfer.runtime.op` and `twinfer.runtime.machine` define."""

from twinfer.runtime.machine import Machine
from twinfer.runtime.op import Held, Op, Operand, as_list, common_type, require_integers

__all__ = ["Held", "Machine", "Op", "Operand", "as_list", "common_type", "require_integers"]
