"""The expression and loop IR, and the back ends that compile it. Knows no graph."""

from twinfer.kernels import expr as expr  # it and `functions` import each other, and this order works
