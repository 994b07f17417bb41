"""Device ids, and the devices behind them. A driver is loaded only when one of its devices is asked for."""

from __future__ import annotations

import importlib.metadata
import importlib.util
import re
import reprlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache

from twinfer.runtime.devices.base import Device
from twinfer.runtime.errors import InputError

ENTRY_POINTS = "twinfer.devices"
"""An entry point `NAME` is a function that returns devices whose ids are `NAME`, `NAME.0` or `NAME:anything`."""

_ID = re.compile(r"(?P<name>(?P<family>[\w-]{1,40})(?:[:.][\w:.-]{1,80})?)(?:@(?P<precision>\w{1,16}))?", re.ASCII)
SITE_PART = "[a-z0-9](?:[a-z0-9-]{0,61}[a-z0-9])?"
_ON_SITE = re.compile(rf"({SITE_PART}(?:\+{SITE_PART})?)/(.*)", re.ASCII | re.IGNORECASE)
_NARROW = ("f16", "bf16")


def _reference() -> Sequence[Device]:
    from twinfer.runtime.devices.reference import ReferenceDevice

    return [ReferenceDevice()]


def _cpu() -> Sequence[Device]:
    from twinfer.runtime.devices.native import cpu_device

    return [cpu_device()]


def _gpus() -> Sequence[Device]:
    from twinfer.runtime.devices.native import GPU_ADVICE, gpu_devices

    if not (found := gpu_devices()):
        raise InputError(GPU_ADVICE)
    return found


def _plugins() -> Sequence[Device]:
    if importlib.util.find_spec("openvino") is None:
        raise InputError("OV: devices need the openvino extra: pip install openvino")
    from twinfer.runtime.devices.openvino_device import openvino_devices

    return openvino_devices()


_BUILT_IN: dict[str, Callable[[], Sequence[Device]]] = {"REF": _reference, "CPU": _cpu, "GPU": _gpus, "OV": _plugins}
_PRECISIONS = {"REF": _NARROW, "CPU": _NARROW, "GPU": _NARROW, "OV": (*_NARROW, "default")}


@dataclass(frozen=True)
class DeviceId:
    family: str
    name: str
    """In upper case and without a final ".0", so that the spellings of one device are equal."""
    precision: str | None = None

    @staticmethod
    def parse(text: str) -> DeviceId:
        """Loads no driver, so it cannot tell whether the family has a device of this name."""
        on_site = _ON_SITE.fullmatch(text.strip())
        match = _ID.fullmatch(on_site[2] if on_site else text.strip())
        family = match["family"].upper() if match else ""
        if not match or not (on_site or family in _BUILT_IN or family in _added()):
            known = ", ".join(["REF", "CPU", "GPU", "OV:CPU", "OV:GPU", *_added()])
            raise InputError(f"unknown device {reprlib.repr(text)}; device ids look like {known}")
        precision = (match["precision"] or "f32").lower()
        if precision != "f32" and precision not in (allowed := _PRECISIONS.get(family, (precision,))):
            raise InputError(f"device {text!r} asks for an unknown precision; {family} takes {', '.join(allowed)}")
        name = (f"{on_site[1].lower()}/" if on_site else "") + _plain(match["name"])
        return DeviceId(family, name, None if precision == "f32" else precision)

    @property
    def site(self) -> str:
        """On a cluster, the name starts with "NODE/" or "NODE+ENVIRONMENT/". Otherwise this is empty."""
        return self.name.rpartition("/")[0]

    @property
    def local(self) -> DeviceId:
        """As its own node knows it."""
        return replace(self, name=self.name.rpartition("/")[2])

    @property
    def suffix(self) -> str:
        return f"@{self.precision}" if self.precision else ""

    def __str__(self) -> str:
        return self.name + self.suffix


def _plain(name: str) -> str:
    return name.upper().removesuffix(".0")


def _added() -> dict[str, importlib.metadata.EntryPoint]:
    found = importlib.metadata.entry_points(group=ENTRY_POINTS)
    return {point.name.upper(): point for point in found if point.name.upper() not in _BUILT_IN}


def families() -> list[str]:
    return [*_BUILT_IN, *_added()]


@cache
def devices_of(family: str) -> Sequence[Device]:
    """Loads the family's driver. If there is none, an InputError says what to install."""
    return tuple((_BUILT_IN.get(family) or _added()[family].load())())


@cache
def _named(family: str, name: str) -> Device:
    if "/" in name:
        raise InputError(f"unknown device {name!r}: an id with a node needs --ray")
    if family not in families():
        raise InputError(f"there is no device {name}; the families here are {', '.join(families())}")
    present = devices_of(family)
    for device in present:
        if _plain(device.info.id) == name:
            return device
    others = ", ".join(device.info.id for device in present) or "none"
    raise InputError(f"there is no device {name}; the {family} devices here are {others}")


def find(device: DeviceId) -> Device:
    return _named(device.family, device.name)
