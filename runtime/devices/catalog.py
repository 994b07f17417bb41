"""Device ids, and the devices behind them. A driver is loaded only when one of its devices is asked for."""

from __future__ import annotations

import importlib.metadata
import importlib.resources
import importlib.util
import re
import reprlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, lru_cache, partial
from typing import Any

from twinfer.runtime.devices import environments, openvino_options
from twinfer.runtime.devices.base import Device
from twinfer.runtime.errors import InputError
from twinfer.runtime.frameworks import FRAMEWORKS, Framework

ENTRY_POINTS = "twinfer.devices"
"""An entry point `NAME` is a function that returns devices whose ids are `NAME`, `NAME.0` or `NAME:anything`."""

_ID = re.compile(r"(?P<name>(?P<family>[\w-]{1,40})(?:[:.][\w:.-]{1,80})?)(?:@(?P<precision>\w{1,16}))?", re.ASCII)
_PART = environments.NAME_PATTERN
_ON_SITE = re.compile(rf"({_PART}|(?:{_PART})?\+{_PART})/(.*)", re.ASCII | re.IGNORECASE)
_NARROW = ("f16", "bf16")


def _reference() -> Sequence[Device]:
    from twinfer.runtime.devices.reference import ReferenceDevice

    return [ReferenceDevice()]


def _cpu() -> Sequence[Device]:
    from twinfer.runtime.devices.native import cpu_device

    return [cpu_device()]


def _gpus() -> Sequence[Device]:
    from twinfer.runtime.devices.native import gpu_devices

    return gpu_devices()


def _plugins() -> Sequence[Device]:
    if importlib.util.find_spec("openvino") is None:
        raise InputError("OV: devices need the openvino extra: pip install openvino")
    from twinfer.runtime.devices.openvino_device import openvino_devices

    return openvino_devices()


def _framework(framework: Framework) -> Sequence[Device]:
    from twinfer.runtime.devices.framework_device import FrameworkDevice

    return [FrameworkDevice(framework)]


@dataclass(frozen=True)
class DeviceId:
    family: str
    name: str
    """The name is in upper case and has no final ".0", so that the spellings of one device are equal."""
    precision: str | None = None
    options: tuple[tuple[str, str], ...] = ()
    """These plugin options are set, sorted by key. They are no part of the id's text."""

    @staticmethod
    def parse(text: str) -> DeviceId:
        """Read an id. No driver is loaded, so the family may turn out to have no device of this name."""
        on_site = _ON_SITE.fullmatch(text.strip())
        match = _ID.fullmatch(on_site[2] if on_site else text.strip())
        family = match["family"].upper() if match else ""
        if not match or not (on_site or family in _BUILT_IN or family in _entry_points()):
            known = ", ".join(["REF", "CPU", "GPU", "OV:CPU", "OV:GPU", *_entry_points()])
            raise InputError(f"unknown device {reprlib.repr(text)}; device ids look like {known}")
        if on_site and on_site[1].startswith("+") and family != "OV":
            raise InputError(f"unknown device {reprlib.repr(text)}; another environment has only OV: devices")
        precision = (match["precision"] or "f32").lower()
        if precision != "f32" and precision not in (
            allowed := _BUILT_IN.get(family, _OTHER).precisions or (precision,)
        ):
            raise InputError(f"device {text!r} asks for an unknown precision; {family} takes {', '.join(allowed)}")
        name = (f"{on_site[1].lower()}/" if on_site else "") + _plain(match["name"])
        return DeviceId(family, name, None if precision == "f32" else precision)

    @property
    def site(self) -> str:
        """Return the "NODE", "NODE+ENVIRONMENT" or "+ENVIRONMENT" that starts the name, or else an empty string."""
        return self.name.rpartition("/")[0]

    @property
    def node(self) -> str:
        """Return the name of the cluster's node that the id names, or else an empty string."""
        return self.site.partition("+")[0]

    @property
    def local(self) -> DeviceId:
        """Return the id as the device's own node and environment know it."""
        return replace(self, name=self.name.rpartition("/")[2])

    @property
    def suffix(self) -> str:
        return f"@{self.precision}" if self.precision else ""

    def __str__(self) -> str:
        return self.name + self.suffix

    def with_options(self, options: Mapping[str, str]) -> DeviceId:
        """Return the id with these options set, beside those that it has."""
        return replace(self, options=tuple(sorted((dict(self.options) | dict(options)).items())))

    def configured_like(self, other: DeviceId) -> DeviceId:
        """Return this device with the other's precision and options."""
        return replace(self, precision=other.precision, options=other.options)


@dataclass(frozen=True)
class Family:
    """What is known of a kind of device without loading its driver."""

    load: Callable[[], Sequence[Device]]
    precisions: tuple[str, ...] = _NARROW
    """An id may have these suffixes. If there are none, the device itself judges them."""
    caches_kernels: bool = False
    """What one process compiles, the next finds on disk."""

    takes_options = False
    runner = "twinfer_runner.py"
    """This file has the function by which a reproducer runs a model on such a device."""
    requirements = "twinfer"
    """A reproducer needs only these packages."""

    def runner_source(self) -> str:
        return (importlib.resources.files(__package__) / self.runner).read_text(encoding="utf-8")

    def settings(self, device: DeviceId) -> dict[str, Any]:
        """Return what a reproducer's runner must know. Under "config" are all the options in effect."""
        return {"plugin": None, "config": {}}

    def remedies(self, device: DeviceId) -> list[dict[str, str]]:
        """Return the options that may mend wrong outputs, and that are not yet in effect."""
        return []

    def is_tuning(self, key: str, value: str) -> bool:
        """Return whether an option only tunes arithmetic or threads, so that a remote caller may set it."""
        return False


class _OpenVino(Family):
    takes_options = True
    runner = "openvino_runner.py"
    requirements = "openvino and numpy"

    def settings(self, device: DeviceId) -> dict[str, Any]:
        plugin = device.local.name.removeprefix("OV:")
        config = openvino_options.configuration(plugin, device.precision, dict(device.options))
        defaults = openvino_options.list_defaults(plugin, device.precision, dict(device.options))
        return {"plugin": plugin, "config": config, "defaults": defaults}

    def remedies(self, device: DeviceId) -> list[dict[str, str]]:
        now = self.settings(device)
        changes = (
            {key: value for key, value in remedy.items() if now["config"].get(key) != value}
            for remedy in openvino_options.remedies(now["plugin"])
        )
        return [dict(change) for change in dict.fromkeys(tuple(change.items()) for change in changes) if change]

    def is_tuning(self, key: str, value: str) -> bool:
        return openvino_options.is_tuning(key, value)


_BUILT_IN = {
    "REF": Family(_reference),
    "CPU": Family(_cpu, caches_kernels=True),
    "GPU": Family(_gpus, caches_kernels=True),
    "OV": _OpenVino(_plugins, (*_NARROW, "default")),
    **{family: Family(partial(_framework, framework), ("f32",)) for family, framework in FRAMEWORKS.items()},
}
_OTHER = Family(list, precisions=())
"""Nothing is known of a family that an entry point adds."""


def family_of(device: DeviceId) -> Family:
    return _BUILT_IN.get(device.family, _OTHER)


def _plain(name: str) -> str:
    return name.upper().removesuffix(".0")


def _entry_points() -> dict[str, importlib.metadata.EntryPoint]:
    found = importlib.metadata.entry_points(group=ENTRY_POINTS)
    return {point.name.upper(): point for point in found if point.name.upper() not in _BUILT_IN}


def families() -> list[str]:
    """Return the families whose devices run an IR, which the frameworks' do not."""
    return [family for family in (*_BUILT_IN, *_entry_points()) if family not in FRAMEWORKS]


def list_environment_families() -> list[str]:
    return [f"+{name}/OV" for name in environments.read()]


def add_environments(pythons: Mapping[str, str]) -> None:
    """Make the OpenVINO of each of these interpreters a family, in this process and in the workers that it starts."""
    before = environments.read()
    environments.add(pythons)
    if not before.items() <= environments.read().items():
        for lookup in (devices_of, _find_named, _configure):
            lookup.cache_clear()


@cache
def devices_of(family: str) -> Sequence[Device]:
    """Load the family's driver, and return its devices. If there is none, an InputError says what to install."""
    if family.startswith("+"):
        from twinfer.runtime.devices.openvino_device import environment_devices

        name = family[1:].partition("/")[0]
        return tuple(environment_devices(name, environments.find_interpreter(name)))
    return tuple(_BUILT_IN[family].load() if family in _BUILT_IN else _entry_points()[family].load()())


@cache
def _find_named(family: str, name: str) -> Device:
    if name.startswith("+"):
        family = f"{name.partition('/')[0]}/{family}"
    elif "/" in name:
        raise InputError(f"unknown device {name!r}: an id with a node needs --ray")
    elif family not in families() and family not in FRAMEWORKS:
        raise InputError(f"there is no device {name}; the families here are {', '.join(families())}")
    present = devices_of(family)
    for device in present:
        if _plain(device.info.id) == name.upper():
            return device
    others = ", ".join(device.info.id for device in present) or "none"
    raise InputError(f"there is no device {name}; the {family} devices here are {others}")


@lru_cache(maxsize=64)
def _configure(family: str, name: str, options: tuple[tuple[str, str], ...]) -> Device:
    return _find_named(family, name).with_options(dict(options))


def find(device: DeviceId) -> Device:
    return (
        _configure(device.family, device.name, device.options)
        if device.options
        else _find_named(device.family, device.name)
    )
