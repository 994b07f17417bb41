"""The CUDA driver, for NVIDIA's cards. It compiles with NVRTC, and replays command lists as graphs."""
