"""The threads that help callers with their runs."""

from __future__ import annotations

import contextlib
import queue
import threading

from twinfer.kernels.cpu.run_layout import HELD, ORDER, SEAT_SHIFT
from twinfer.kernels.cpu.runs import CpuRun, Mailbox

_STOPPING_SECONDS = 1.0


class Helper:
    """A helper works on whichever run it was last sent to. It takes the GIL only to fall asleep and to wake."""

    def __init__(self) -> None:
        """Raise RuntimeError if the system will not start another thread."""
        self._mailbox = Mailbox()
        self._runs: dict[int, CpuRun | None] = {}
        """The thread may still read the control blocks of these orders."""
        self._alarm: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._is_asleep = self._is_stopped = False
        self._thread = threading.Thread(target=self._serve, name="twinfer-cpu", daemon=True)
        self._thread.start()

    def send(self, run: CpuRun | None, seat: int = 0) -> None:
        """Have it leave its run after the units that it has claimed, and take a seat in this one, or sleep."""
        words, runs = self._mailbox.words, self._runs
        order = run.control | seat << SEAT_SHIFT if run else 0
        earlier, held = words[ORDER], words[HELD]
        self._runs = {held: runs.get(held), earlier: runs.get(earlier), order: run}
        words[ORDER] = order
        if self._is_asleep and run:
            self._alarm.put(None)

    def stop(self) -> None:
        self._is_stopped = True
        self.send(None)
        self._alarm.put(None)

    def join(self) -> None:
        """Wait until it has left the replay loop, whose code is unloaded when the interpreter exits."""
        if self._thread is not threading.current_thread():
            self._thread.join(_STOPPING_SECONDS)

    def _serve(self) -> None:
        words = self._mailbox.words
        while not self._is_stopped:
            with contextlib.suppress(MemoryError):  # the others do its share
                self._mailbox.serve()
            self._is_asleep = True
            if words[ORDER] == words[HELD]:
                self._alarm.get()
            self._is_asleep = False
