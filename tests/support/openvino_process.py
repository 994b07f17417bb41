"""Stock OpenVINO in a process of its own, for files that may crash it."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool

from stock_openvino import core


class OpenVinoProcess:
    """Each method returns None if OpenVINO refuses the file or dies of it."""

    def __init__(self):
        self._pool = None

    def read_types(self, xml):
        """Return the name of each output's element type."""
        return self._call(_read_types, xml)

    def resave(self, xml, target):
        """Save the model again, which spells out the default of each attribute. Return the new path."""
        return self._call(_resave, xml, target)

    def run(self, xml, inputs):
        """Return the outputs of the CPU plugin, computed in f32."""
        return self._call(_run, xml, inputs)

    def close(self):
        if self._pool:
            self._pool.shutdown()
            self._pool = None

    def _call(self, function, *arguments):
        self._pool = self._pool or ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        try:
            return self._pool.submit(function, *arguments).result()
        except BrokenProcessPool:
            self.close()
        except (RuntimeError, IndexError, ValueError, MemoryError):  # how its C++ exceptions arrive
            pass
        return None


def _read_types(xml):
    return [output.get_element_type().to_string() for output in core().read_model(xml).outputs]


def _resave(xml, target):
    model = core().read_model(xml)
    import openvino  # only after `core` has switched its telemetry off

    openvino.serialize(model, target, target.with_suffix(".bin"))
    return target


def _run(xml, inputs):
    compiled = core().compile_model(xml, "CPU", {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": 1})
    return compiled(inputs).to_tuple()
