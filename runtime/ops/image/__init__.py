"""These ops resize, warp or recolour images."""
