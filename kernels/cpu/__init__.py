"""The CPU back end: kernels are vectorised into LLVM IR, compiled by llvmlite, and replayed on a thread pool."""
