"""From a graph to kernels, and the executable that launches them."""
