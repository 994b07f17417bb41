"""The OpenCL driver, which is the only code that imports pyopencl."""
