"""The expression and loop IR, and the back ends that compile it. It knows no graph."""
