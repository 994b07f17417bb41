"""The diff of a source model, in which each device gets it through the converter that its users would take."""

from __future__ import annotations

from dataclasses import dataclass, replace

from twinfer.runtime.conversion.converters import Converter
from twinfer.runtime.conversion.source_file import CONVERTER_FAILURES, Guide, SourceFile
from twinfer.runtime.conversion.worker import WorkersWithFramework
from twinfer.runtime.devices.base import Progress
from twinfer.runtime.devices.catalog import DeviceId
from twinfer.runtime.diff import DiffReport, DiffRequest, diff
from twinfer.runtime.errors import TwinferError
from twinfer.runtime.frameworks import FRAMEWORKS
from twinfer.runtime.frameworks.base import SourceGraph
from twinfer.runtime.graph import Graph
from twinfer.runtime.workers import DisposableWorkers, ModelSource


def diff_source(
    source: SourceFile, request: DiffRequest, workers: DisposableWorkers, progress: Progress | None = None
) -> DiffReport:
    """Compare the devices. One whose converter fails has that failure as its result."""
    tested, baseline = request.resolve_devices()
    routes: dict[str, ModelSource | _Refusal] = {}
    converters = []
    for device in [*tested.values(), *filter(None, [baseline])]:
        if device.family in FRAMEWORKS:
            source.require_own(device)
            routes[device.name] = _Unconverted(str(source.path))
            continue
        if progress:
            progress(f"converting the model for {device}", 0, 0)
        converters.append(converter := source.choose_converter(device))
        model = source.convert(converter)
        routes[device.name] = _Refusal.of(model, converter) if isinstance(model, TwinferError) else model
    routed = _RoutedModel(source.make_guide(converters), tuple(routes.items()))
    signature = replace(source.signature, stateful=bool(routed.read().sinks))
    return diff(routed, source.add_examples(request), WorkersWithFramework(workers, source.worker), progress, signature)


@dataclass(frozen=True)
class _Unconverted:
    path: str

    def read(self) -> Graph:
        return SourceGraph((), (), path=self.path)


@dataclass(frozen=True)
class _Refusal:
    kind: type[TwinferError]
    message: str

    @staticmethod
    def of(error: TwinferError, converter: Converter) -> _Refusal:
        kind = next(kind for kind in CONVERTER_FAILURES if isinstance(error, kind))
        return _Refusal(kind, f"{'OpenVINO' if converter.plugin else 'twinfer'} does not convert the model: {error}")


@dataclass(frozen=True)
class _RoutedModel:
    guide: Guide
    routes: tuple[tuple[str, ModelSource | _Refusal], ...]
    """These go by the device's name. Any other device, which is the reference, runs the guide."""

    def read(self) -> Graph:
        return self.guide.read()

    def route_to(self, device: DeviceId) -> ModelSource:
        route = dict(self.routes).get(device.name, self.guide)
        if isinstance(route, _Refusal):
            raise route.kind(route.message)
        return route
