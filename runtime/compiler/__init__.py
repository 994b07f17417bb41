"""The released import paths of the lowering language, which is in `twinfer.runtime.lowering`."""
