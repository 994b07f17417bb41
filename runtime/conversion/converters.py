"""The converters from a framework's file to IR, and which of them a device's users would take."""

from __future__ import annotations

import importlib.metadata
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, cast

from twinfer.runtime.analysis.signature import Signature
from twinfer.runtime.boundary import parameter
from twinfer.runtime.devices import catalog
from twinfer.runtime.devices.catalog import DeviceId
from twinfer.runtime.errors import InputError, ModelError, UnsupportedError
from twinfer.runtime.frameworks import TORCH, Framework
from twinfer.runtime.graph import Graph, Port
from twinfer.runtime.ir.reader import read_model
from twinfer.runtime.ir.writer import write_model

if TYPE_CHECKING:
    from twinfer.runtime.devices.openvino_device import OpenVinoDevice


@dataclass(frozen=True)
class Converter:
    """A converter makes IR of a framework's file. Its methods load a framework or OpenVINO, so a worker calls them."""

    plugin: DeviceId | None = None
    """The converter is of the OpenVINO that has this CPU plugin. Without one, it is twinfer's PyTorch front end."""
    as_if_unsaved: bool = False
    """The user's program is in memory, so what saving it has lost is restored for the converter."""

    @staticmethod
    def choose(framework: Framework, device: DeviceId) -> Converter:
        if framework is TORCH and device.family != "OV":
            return Converter()
        return Converter.of_openvino(device.site if device.site.startswith("+") else "")

    @staticmethod
    def of_openvino(environment: str = "") -> Converter:
        return Converter(DeviceId.parse(f"{environment}/OV:CPU" if environment else "OV:CPU"))

    def describe(self) -> str:
        return self.open_plugin().info.driver if self.plugin else f"twinfer {importlib.metadata.version('twinfer')}"

    def open_plugin(self) -> OpenVinoDevice:
        assert self.plugin
        try:
            return cast("OpenVinoDevice", catalog.find(self.plugin))
        except InputError as error:
            raise InputError(f"the model goes through OpenVINO's converter, but {error}") from None

    def convert(self, source: Path, signature: Signature, xml: Path) -> None:
        """Write an IR with the source's own inputs and outputs. An UnsupportedError is the converter's refusal."""
        if not self.plugin:
            from twinfer.runtime.pytorch.programs import load_program, translate_program

            write_model(_align(translate_program(load_program(source)).graph, signature), xml)
            return
        self.open_plugin().convert(source, xml, self.as_if_unsaved)
        try:
            write_model(_align(read_model(xml), signature), xml)
        except ModelError as error:
            raise ModelError(f"twinfer cannot read the IR that OpenVINO makes of {source.name}: {error}") from None


def _align(graph: Graph, signature: Signature) -> Graph:
    """Give the ports the source's names and order. An input that the converter has dropped comes back, unused."""
    unclaimed = {port: {port.name, *port.aliases, port.value.node.name} for port in graph.inputs}
    inputs = []
    for spec in signature.inputs:
        port = next((port for port, names in unclaimed.items() if spec.name in names), None)
        if port and port.value.dtype is not spec.dtype:
            raise UnsupportedError(f"input {spec.name!r} is given type {port.value.dtype}, and not {spec.dtype}")
        inputs.append(Port(spec.name, port.value if port else parameter(spec.name, spec.dtype, spec.shape)))
        if port:
            del unclaimed[port]
    if unclaimed:
        raise UnsupportedError(f"the IR has an input {next(iter(unclaimed)).name!r}, which the source model lacks")
    if len(graph.outputs) != len(signature.outputs):
        raise UnsupportedError(f"the IR has {len(graph.outputs)} outputs, and the source {len(signature.outputs)}")
    named = {name: port for port in graph.outputs for name in (port.name, *port.aliases)}
    ordered = [named[spec.name] for spec in signature.outputs if spec.name in named]
    ports = ordered if len(ordered) == len(graph.outputs) else graph.outputs
    outputs = (Port(spec.name, port.value) for spec, port in zip(signature.outputs, ports, strict=True))
    return replace(graph, inputs=tuple(inputs), outputs=tuple(outputs))
