"""The errors that twinfer raises on purpose. Each message names its cause."""

import signal as signals


class TwinferError(Exception):
    """The base of them all."""

    ends_sequence = False
    """The call was a sequence's step, and the state did not survive it."""


class ModelError(TwinferError):
    """The model is broken, or uses something that is not part of the format."""


class InputError(TwinferError):
    """The caller's tensors or options do not suit the model."""


class LimitError(InputError):
    """The model or the request asks for more than a stated limit allows."""


class NoRoomError(LimitError):
    """The memory that is free now is too little."""


class UnsupportedError(TwinferError):
    """The device cannot run this model as it is declared."""


class DeviceError(TwinferError):
    """The device failed to compile or to run a valid model."""


class CrashError(DeviceError):
    """The process that ran the device died."""

    def __init__(self, message: str, signal: str | None = None) -> None:
        super().__init__(message)
        self.signal = signal
        """This is the signal's name, such as "SIGFPE", if one was the cause."""

    @staticmethod
    def of_exit(who: str, code: int, last_lines: list[str]) -> "CrashError":
        """Describe a process's end from its return code, which is negative for a signal."""
        name = next((known.name for known in signals.Signals if -known == code), None)
        cause = f"died of {name} ({signals.strsignal(-code)})" if name else f"exited with status {code}"
        last_words = "; it last printed:\n" + "\n".join(last_lines) if last_lines else ""
        return CrashError(f"{who} {cause}{last_words}", name)

    @property
    def was_killed(self) -> bool:
        """Tell whether it was ended from outside, which says nothing against its calls."""
        return self.signal in ("SIGKILL", "SIGTERM")


class NodeLostError(DeviceError):
    """The device's machine is gone, which says nothing against the device or the model."""


class FilesUnavailableError(TwinferError):
    """The machine cannot read a model's files now, which says nothing against the model."""


class DeadlineError(TwinferError):
    """The call did not finish in the time it was given."""


class OperandError(TwinferError):
    """An op's operands or attributes break its rules.

    Whoever walks the graph adds the layer, and raises it again as a ModelError or an InputError.
    """
