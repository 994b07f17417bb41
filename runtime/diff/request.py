"""What a diff or a triage is asked."""

from __future__ import annotations

import reprlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from twinfer.runtime.analysis.signature import Signature
from twinfer.runtime.devices.catalog import DeviceId, family_of
from twinfer.runtime.diff.bounds import Tolerance
from twinfer.runtime.errors import InputError
from twinfer.runtime.workers import DEFAULT_TIMEOUT

REFERENCE = "REF"
MAX_STEPS = 4096
MAX_REPEAT = 10_000

Tensors = Sequence[tuple[str, np.ndarray]]
OptionValue = str | bool | int | float


class Step(NamedTuple):
    """A call that the baseline has made, with its tensors by name."""

    inputs: Mapping[str, np.ndarray]
    outputs: Mapping[str, np.ndarray]


NextStep = Callable[[Sequence[Step]], Tensors | None]
"""It is shown the baseline's steps so far, and gives inputs for the next one, or None to end the sequence."""


@dataclass(frozen=True)
class DiffRequest:
    inputs: Tensors = ()
    """Inputs that are left out are generated."""
    outputs: Sequence[str] = ()
    """An empty list asks for all outputs."""
    devices: Sequence[str] = ("CPU", "GPU")
    baseline: str = REFERENCE
    expected: Tensors = ()
    """If there are any expected outputs, they are the baseline."""
    tolerance: Tolerance | None = None
    seed: int = 0
    shapes: Mapping[str, Sequence[int]] = field(default_factory=dict)
    """Generated inputs take these shapes."""
    timeout: float = DEFAULT_TIMEOUT
    """Each device gets this many seconds, compiling included."""
    options: Mapping[str, Mapping[str, OptionValue]] = field(default_factory=dict)
    """These plugin options are by device id. An id without a suffix stands for that device at every precision."""
    steps: int | Sequence[Tensors] | NextStep | None = None
    """These calls share one state. What a step leaves out comes from `inputs`, or else is generated."""
    repeat: int = 1
    """Each device under test makes the calls this many times, from fresh state, to catch a flaky fault."""
    sweep: bool = False
    """Try many generated shapes and masks, until one fails."""

    def __post_init__(self) -> None:
        count = len(self.steps) if isinstance(self.steps, Sequence) else self.steps
        if isinstance(count, int) and not 1 <= count <= MAX_STEPS:
            raise InputError(f"there are {count} steps; there may be 1 to {MAX_STEPS}")
        if not 1 <= self.repeat <= MAX_REPEAT:
            raise InputError(f"repeat is {self.repeat}; it may be 1 to {MAX_REPEAT}")
        if self.sweep and self.expected:
            raise InputError("`expected` is for one set of inputs, so it cannot be the baseline of a sweep")

    def given(self, signature: Signature) -> tuple[dict[int, np.ndarray], dict[int, tuple[int, ...]]]:
        """Return the inputs and the shapes by position, checked. Listed steps are checked too."""
        shapes = {signature.input_index(name): tuple(shape) for name, shape in self.shapes.items()}
        for index, shape in shapes.items():
            if min(shape, default=0) < 0 or len(shape) > 32:
                raise InputError(f"no tensor has the shape {list(shape)}, given for {signature.inputs[index].name!r}")
            signature.inputs[index].check_shape(shape)
        for number, step in enumerate(self.steps if isinstance(self.steps, Sequence) else ()):
            try:
                signature.given(step)
            except InputError as error:
                raise InputError(f"step {number}: {error}") from None
        return signature.given(self.inputs), shapes

    def resolve_devices(self) -> tuple[dict[str, DeviceId], DeviceId | None]:
        """Return the devices under test by their spelling, and the baseline unless it is `expected`, with options.

        The baseline gets only options that name no device under test, so that a device can be compared with itself.
        """
        if not self.devices:
            raise InputError("there is no device to compare")
        tested = {name: DeviceId.parse(name) for name in self.devices}
        baseline = None if self.expected else DeviceId.parse(self.baseline)
        for key, options in sorted(self.options.items(), key=lambda item: "@" in item[0]):
            texts = {name: _spell(value) for name, value in options.items()}
            if texts and not family_of(DeviceId.parse(key)).takes_options:
                raise InputError(f"{key} takes no options; only OV: devices do")
            if named := [name for name, device in tested.items() if _names(key, device)]:
                tested |= {name: tested[name].with_options(texts) for name in named}
            elif baseline and _names(key, baseline):
                baseline = baseline.with_options(texts)
            else:
                raise InputError(f"there are options for {key}, which is not among the devices")
        return tested, baseline

    def with_plugin_options(self, options: Mapping[str, OptionValue]) -> DiffRequest:
        """Return the request with these options for every device under test that takes any."""
        takers = [name for name in self.devices if family_of(DeviceId.parse(name)).takes_options]
        if options and not takers:
            raise InputError("options are for OV: devices, and none is under test")
        return replace(self, options=dict.fromkeys(takers, options)) if options else self

    def require_tuning_options(self) -> None:
        """Refuse every option that does more than tune arithmetic or threads, as a remote caller's must be."""
        self.resolve_devices()
        for key, options in self.options.items():
            for name, value in options.items():
                if not family_of(DeviceId.parse(key)).is_tuning(name, _spell(value)):
                    raise InputError(
                        f"the option {reprlib.repr(name)} with the value {reprlib.repr(value)} is not allowed here: "
                        "a server takes only options that tune arithmetic or threads"
                    )


def _names(key: str, device: DeviceId) -> bool:
    named = DeviceId.parse(key)
    return named.name == device.name and ("@" not in key or named.precision == device.precision)


def _spell(value: OptionValue) -> str:
    """Return an option's value as a plugin reads it."""
    if isinstance(value, bool):
        return "YES" if value else "NO"
    return str(value)
