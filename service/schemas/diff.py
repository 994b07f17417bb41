"""A diff across devices."""

from typing import Annotated

from pydantic import Field

from twinfer.runtime.diff import Comparison
from twinfer.runtime.diff.report import Answer, PartedVariable, PromptSummary, Status, StepAgreement, Verdict
from twinfer.runtime.diff.request import MAX_REPEAT, MAX_STEPS
from twinfer.runtime.diff.sweep import SweptInputs
from twinfer.service.schemas.tensors import Count, RequestedOutputs, RequestTensors, Schema, Shape, TypedTensor

Bound = Annotated[float, Field(ge=0, allow_inf_nan=False)]
PluginOptions = Annotated[dict[str, str | bool | int | float], Field(max_length=32)]


class Tolerance(Schema):
    """A bound on each float, |actual - expected| <= atol + rtol * |expected|. With one given, the other is 0."""

    rtol: Bound | None = None
    atol: Bound | None = None


class Generate(Schema):
    seed: Count = 0
    shapes: dict[str, Shape] = Field(default={})
    """These shapes, by input name, settle dynamic dimensions."""


class Step(Schema):
    inputs: RequestTensors = Field(default=[])
    """What a step leaves out comes from the request's `inputs`, or else is generated."""


StepCount = Annotated[Count, Field(ge=1, le=MAX_STEPS)]
StepList = Annotated[list[Step], Field(min_length=1, max_length=MAX_STEPS)]


class DiffRequest(Schema):
    inputs: RequestTensors = Field(default=[])
    """Inputs that are left out are generated."""
    outputs: RequestedOutputs = Field(default=[])
    """These outputs are compared; by default, all are."""
    devices: Annotated[list[str], Field(min_length=1, max_length=64)] | None = None
    """These devices are under test; by default, CPU and GPU are."""
    baseline: str = "REF"
    """If this is left out for a model that was uploaded as ONNX, it is ORT:CPU."""
    expected: RequestTensors = Field(default=[])
    """If outputs from elsewhere are given, they are the baseline."""
    tolerance: Tolerance | None = None
    """By default the bound comes from what rounding does to this model."""
    generate: Generate = Generate()
    timeout: Annotated[float, Field(gt=0, allow_inf_nan=False)] | None = None
    """Each call on a device gets this many seconds, compiling included, up to the server's own limit."""
    options: Annotated[dict[str, PluginOptions], Field(max_length=64)] = Field(default={})
    """Plugin options go by device id. Only those that tune arithmetic or threads are allowed."""
    steps: StepCount | StepList | None = None
    """These calls, or this many generated ones, share one state. A stateful model given no inputs takes 16."""
    prompt: str | None = None
    """A language model takes this text in place of tensors. Every device is fed the baseline's greedy answer."""
    max_tokens: StepCount | None = None
    """The answer to `prompt` has at most this many tokens; by default, 16."""
    repeat: Annotated[Count, Field(ge=1, le=MAX_REPEAT)] = 1
    """Each device runs this many times on the same inputs, to catch a flaky fault."""
    sweep: bool = False
    """Try many generated shapes and masks, and report the first that fails."""
    return_outputs: bool = True
    """False leaves the tensors out of the reply."""


class DeviceSummary(Schema):
    device: str
    """The id is spelled as in the request."""
    status: Status
    error: str | None
    signal: str | None
    """A worker that crashed died of this signal."""
    emulated: bool
    fallback_layers: int
    seconds: float | None
    """One inference took this long, after compiling."""
    comparisons: list[Comparison]
    precision: str | None = None
    """The device really computed in this precision. `f32` stands for the model's declared types."""
    options: dict[str, str] = Field(default={})
    varies: bool = False
    """Another run on the same inputs gave other outputs."""
    step: int = 0
    """The outputs and the comparisons are of this step."""
    first_mismatch_step: int | None = None
    """Steps count from 0."""
    variable: PartedVariable | None = None
    """This variable is the first to differ from the baseline's."""
    repeats: int = 0
    """The device ran all of the steps this many times."""
    mismatched_repeats: int = 0
    agreement: list[StepAgreement] = Field(default=[])
    """A diff of several steps has an entry for each that the baseline has outputs for."""
    answer: Answer | None = None
    """In a diff on a prompt, this is the device's own text, and its agreement with the baseline at each token."""


class DeviceResult(DeviceSummary):
    outputs: list[TypedTensor]


class DiffFindings(Schema):
    verdict: Verdict
    baseline: str
    generated: dict[str, list[int]]
    """The inputs that were generated had these shapes."""
    warnings: list[str]
    steps: int = 1
    """This many calls shared one state."""
    swept: list[SweptInputs] = Field(default=[])
    """A sweep tried these inputs. The report is of the last if that failed, and else of the first."""
    prompt: PromptSummary | None = None


class DiffReply(DiffFindings):
    model_name: str
    model_version: str
    results: list[DeviceResult]
