"""The notes that a file attaches to the model, to layers and to ports. None changes what the graph means."""

import re
from collections.abc import Mapping
from typing import Any
from xml.etree.ElementTree import Element, SubElement

_RELEASE_KEYS = ("OpenVINO Runtime", "Runtime_version")


def read_metadata(net: Element) -> dict[str, Any]:
    section = net.find("rt_info")
    return {} if section is None else _read_entries(section)


def write_metadata(net: Element, metadata: Mapping[str, Any]) -> None:
    """Write the model's rt_info without the release, which would claim an old layout for the packed weights."""
    _add_entries(SubElement(net, "rt_info"), {k: v for k, v in metadata.items() if k not in _RELEASE_KEYS})


def release(metadata: Mapping[str, Any]) -> tuple[int, int] | None:
    """Return the year and the number of the OpenVINO release that saved the file."""
    for key in _RELEASE_KEYS:
        if isinstance(text := metadata.get(key), str) and (found := re.match(r"\s*(20\d\d)\.(\d{1,3})", text)):
            return int(found[1]), int(found[2])
    return None


def is_precise(layer: Element) -> bool:
    marks = _read_marks(layer)
    return "precise" in marks or "f16" in marks.get("DisablePrecisionConversion", {}).get("value", "")


def layout(port: Element) -> str | None:
    return _read_marks(port).get("layout", {}).get("layout") or None


def add_mark(element: Element, name: str, **values: str) -> None:
    section = element.find("rt_info")
    section = SubElement(element, "rt_info") if section is None else section
    SubElement(section, "attribute", {"name": name, "version": "0", **values})


def _read_marks(element: Element) -> dict[str, dict[str, str]]:
    section = element.find("rt_info")
    return {} if section is None else {mark.get("name", ""): mark.attrib for mark in section}


def _read_entries(section: Element) -> dict[str, Any]:
    return {
        entry.get("name", entry.tag) if entry.tag == "info" else entry.tag: (
            entry.get("value") if "value" in entry.attrib else _read_entries(entry)
        )
        for entry in section
    }


def _add_entries(section: Element, entries: Mapping[str, Any]) -> None:
    for key, value in entries.items():
        entry = SubElement(section, "info", name=key)
        if isinstance(value, Mapping):
            _add_entries(entry, value)
        else:
            entry.set("value", str(value))
