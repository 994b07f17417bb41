"""The kernel IR: expressions, index arithmetic and loop nests, for every back end."""

from twinfer.kernels.ir import expr as expr  # it and `functions` import each other, and this order works
