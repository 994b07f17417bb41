"""A sequence's state on one of OpenVINO's plugins, which keep the variables inside an infer request."""

from __future__ import annotations

import contextlib
import time
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from twinfer.runtime.devices.openvino_bridge import PackedTensor, PluginRequest

_COUNTING_SHARE = 0.1
"""A plugin may copy a whole KV cache to tell its size, so counting takes at most this share of the steps' time."""


class SequenceRequest:
    """This is a value of a `State`. Its size is counted after the first step, and then as often as time allows."""

    changes_in_place = True

    def __init__(self, request: PluginRequest) -> None:
        self.request = request
        self.nbytes = 0
        self._seconds_in_hand = 0.0

    def run_step(self, inputs: list[PackedTensor]) -> list[PackedTensor]:
        started = time.perf_counter()
        outputs = self.request.run(inputs, False)
        finished = time.perf_counter()
        self._seconds_in_hand += (finished - started) * _COUNTING_SHARE
        if self._seconds_in_hand >= 0:
            with contextlib.suppress(RuntimeError):  # a plugin that cannot show its variables has still taken the step
                self.nbytes = self.request.count_variable_bytes()
            self._seconds_in_hand = finished - time.perf_counter()
        return outputs
