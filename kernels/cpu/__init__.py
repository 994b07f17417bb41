"""The CPU back end: kernels are vectorised into LLVM IR, and a Numba driver replays them on every core."""
