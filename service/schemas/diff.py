"""A diff across devices."""

from typing import Annotated

from pydantic import Field

from twinfer.runtime.diff import Comparison
from twinfer.runtime.diff.report import Status, Verdict
from twinfer.service.schemas.tensors import Count, RequestedOutputs, RequestTensors, Schema, Shape, TypedTensor

Bound = Annotated[float, Field(ge=0, allow_inf_nan=False)]


class Tolerance(Schema):
    """A bound on each float, |actual - expected| <= atol + rtol * |expected|. With one given, the other is 0."""

    rtol: Bound | None = None
    atol: Bound | None = None


class Generate(Schema):
    seed: Count = 0
    shapes: dict[str, Shape] = Field(default={})
    """By input, for dynamic dimensions."""


class DiffRequest(Schema):
    inputs: RequestTensors = Field(default=[])
    """Those left out are generated."""
    outputs: RequestedOutputs = Field(default=[])
    """By default, all of them."""
    devices: Annotated[list[str], Field(min_length=1, max_length=64)] | None = None
    """By default, CPU and GPU."""
    baseline: str = "REF"
    expected: RequestTensors = Field(default=[])
    """Outputs from elsewhere. If there are any, they are the baseline."""
    tolerance: Tolerance | None = None
    """By default, it follows each output's type and scale."""
    generate: Generate = Generate()
    timeout: Annotated[float, Field(gt=0, allow_inf_nan=False)] | None = None
    """Seconds for each device, compiling included, up to the server's own limit."""
    return_outputs: bool = True
    """False leaves the tensors out of the reply."""


class DeviceSummary(Schema):
    device: str
    """As the request spelled it."""
    status: Status
    error: str | None
    signal: str | None
    """What a worker that crashed died of."""
    emulated: bool
    fallback_layers: int
    seconds: float | None
    """One inference, after compiling."""
    comparisons: list[Comparison]


class DeviceResult(DeviceSummary):
    outputs: list[TypedTensor]


class DiffFindings(Schema):
    verdict: Verdict
    baseline: str
    generated: dict[str, list[int]]
    """The shape of each input that was generated."""
    warnings: list[str]


class DiffReply(DiffFindings):
    model_name: str
    model_version: str
    results: list[DeviceResult]
