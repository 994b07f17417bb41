"""The GPU back end: schedules and code generation here, and the driver that runs their output in `opencl`."""
