"""The released import path of what `twinfer.runtime.boundary` defines."""

from twinfer.runtime.boundary import Constant, Parameter, constant, parameter

__all__ = ["Constant", "Parameter", "constant", "parameter"]
