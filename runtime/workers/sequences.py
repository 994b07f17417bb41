"""The state of a worker's open sequences, which is bounded in number, in bytes and in age."""

import math
import threading
import time
from collections.abc import Hashable
from typing import NamedTuple

from twinfer.runtime.devices.base import State
from twinfer.runtime.errors import InputError, LimitError
from twinfer.runtime.workers.messages import SequenceStep

MAX_SEQUENCES = 1000
IDLE_SECONDS = 3600.0


class SequenceNotOpenError(InputError):
    """A step names a sequence that has no state."""

    @staticmethod
    def of(step: SequenceStep) -> "SequenceNotOpenError":
        return SequenceNotOpenError(f"sequence {step.id!r} is not open: it never started, has ended, or was lost")


class _Sequence(NamedTuple):
    state: State
    generation: int
    size: int
    last_step: float


class SequenceStates:
    """It keeps each model's sequences apart. Any thread may use it, and one step of a sequence runs at a time."""

    def __init__(self, most_bytes: float = math.inf) -> None:
        self.most_bytes = most_bytes
        self._bytes = 0
        self._by_model: dict[Hashable, dict[int | str, _Sequence]] = {}
        self._claims: dict[Hashable, int] = {}
        """The generation engines' caches take these many bytes of the same budget."""
        self._running: set[tuple[Hashable, int | str]] = set()
        self._ended_while_running: dict[tuple[Hashable, int | str], set[int]] = {}
        """It holds the generations that were ended during a step, which must not bring them back."""
        self._changed = threading.Condition()

    def has_any(self, model: Hashable) -> bool:
        return bool(self._by_model.get(model))

    def claim(self, owner: Hashable, size: int) -> bool:
        """Count this many bytes for the owner, in place of its last claim, and tell whether they fit."""
        with self._changed:
            total = self._bytes + size - self._claims.get(owner, 0)
            if size and total > self.most_bytes:
                return False
            self._bytes, self._claims[owner] = total, size
            if not size:
                del self._claims[owner]
            return True

    def acquire(self, model: Hashable, step: SequenceStep, seconds: float) -> bool:
        """Wait this long at most for the sequence's other step to finish, and tell whether it has."""
        with self._changed:
            if is_free := self._changed.wait_for(lambda: (model, step.id) not in self._running, seconds):
                self._running.add((model, step.id))
            return is_free

    def release(self, model: Hashable, step: SequenceStep) -> None:
        with self._changed:
            self._running.discard((model, step.id))
            self._ended_while_running.pop((model, step.id), None)
            self._changed.notify_all()

    def begin_step(self, model: Hashable, step: SequenceStep) -> State:
        """Return a copy of the sequence's state, so that a step that fails changes nothing."""
        with self._changed:
            if step.start:
                self._remove(model, step.id)
                if len(self._by_model.get(model, ())) >= MAX_SEQUENCES:
                    raise LimitError(f"the model already has {MAX_SEQUENCES} open sequences; end one first")
                return {}
            sequence = self._by_model.get(model, {}).get(step.id)
            if sequence is None or sequence.generation != step.generation:
                raise SequenceNotOpenError.of(step)
            return dict(sequence.state)

    def commit_step(self, model: Hashable, step: SequenceStep, state: State) -> None:
        """Keep the state that a step has left, or raise LimitError and keep what there was."""
        size = sum([getattr(value, "nbytes", 0) for value in state.values()])
        with self._changed:
            before = self._by_model.get(model, {}).get(step.id)
            total = self._bytes + size - (before.size if before else 0)
            if total > self.most_bytes and not step.end:
                limit = f"above the limit of {self.most_bytes:,} (half of --memory-budget)"
                if size > self.most_bytes:
                    raise LimitError(f"the sequence's state would hold {size:,} bytes, {limit}")
                raise LimitError(f"the open sequences would hold {total:,} bytes, {limit}; end one first")
            self._remove(model, step.id)
            if not step.end and step.generation not in self._ended_while_running.get((model, step.id), ()):
                self._by_model.setdefault(model, {})[step.id] = _Sequence(
                    state, step.generation, size, time.monotonic()
                )
                self._bytes += size

    def end(self, model: Hashable, step: SequenceStep) -> None:
        """Free the step's sequence, unless its id has been started again since."""
        with self._changed:
            if (model, step.id) in self._running:
                self._ended_while_running.setdefault((model, step.id), set()).add(step.generation)
            sequence = self._by_model.get(model, {}).get(step.id)
            if sequence and sequence.generation == step.generation:
                self._remove(model, step.id)

    def end_all(self, model: Hashable) -> None:
        with self._changed:
            self._bytes -= sum(sequence.size for sequence in self._by_model.pop(model, {}).values())

    def expire(self) -> None:
        oldest = time.monotonic() - IDLE_SECONDS
        with self._changed:
            for model, sequences in self._by_model.items():
                for identity in [key for key, sequence in sequences.items() if sequence.last_step < oldest]:
                    self._remove(model, identity)

    def _remove(self, model: Hashable, identity: int | str) -> None:
        if sequence := self._by_model.get(model, {}).pop(identity, None):
            self._bytes -= sequence.size
