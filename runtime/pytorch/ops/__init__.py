"""The translations of PyTorch's operators, by family. docs/pytorch.md says how to add one."""
