"""The errors that twinfer raises on purpose. Each message names its cause."""


class TwinferError(Exception):
    """The base of them all."""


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
