"""The released import path of what `twinfer.kernels.ir.functions` defines."""

from twinfer.kernels.ir.functions import *  # noqa: F403
