"""Models, ops, the compiler and the devices. Knows no HTTP."""
