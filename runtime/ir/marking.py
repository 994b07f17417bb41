"""Copies an IR with some layers marked to be kept in f32, and with nothing else changed."""

import shutil
from collections.abc import Collection
from pathlib import Path
from xml.etree.ElementTree import ElementTree

from twinfer.runtime.ir import attributes, document, rt_info
from twinfer.runtime.ir.layers import read_layers


def copy_with_marks(xml: Path, weights: Path | None, names: Collection[str], target: Path) -> bool:
    """Write the XML to `target`, and the bin beside it. Return False, with nothing written, if it cannot hold marks.

    The mark is `precise`. OpenVINO 2026 reads `DisablePrecisionConversion` too, but 2024.6 does not.
    """
    net = document.parse(xml)
    if attributes.required(net.attrib, "version", attributes.integer) == 10:
        return False
    for graph in net.iterfind(".//layers/.."):
        if graph is net or graph.tag.endswith("body"):
            for layer in read_layers(graph).values():
                if layer.name in names and not layer.is_a("Result") and not rt_info.is_precise(layer.element):
                    rt_info.add_mark(layer.element, "precise")
    ElementTree(net).write(target, encoding="utf-8", xml_declaration=True)
    if weights:
        shutil.copyfile(weights, target.with_suffix(".bin"))
    return True
