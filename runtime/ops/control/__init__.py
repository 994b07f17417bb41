"""Control flow and state, which the host drives."""
