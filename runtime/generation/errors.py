"""Errors that name the request's parameter at fault."""

from twinfer.runtime.errors import DeviceError, InputError


class ParameterError(InputError):
    """One parameter of a text request cannot be honoured."""

    def __init__(self, message: str, parameter: str | None = None) -> None:
        super().__init__(message)
        self.parameter = parameter


class ContextLengthError(ParameterError):
    """A text has more tokens than the model's context holds."""


class GenerationLostError(DeviceError):
    """The engine does not know a generation, as after a restart of its worker. The caller may ask for it again."""
