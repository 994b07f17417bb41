"""Views of what a job has found."""

from twinfer.service.schemas.diff import DeviceSummary, DiffFindings, Generate
from twinfer.service.schemas.tensors import Schema


class ComparedOutput(Schema):
    name: str
    datatype: str
    shape: list[int]


class StoredResult(DeviceSummary):
    shapes: list[list[int]] | None = None
    """The outputs have these shapes, if this device is shown at a later step than the baseline."""


class DiffSummary(DiffFindings):
    """A diff's reply without the tensors."""

    outputs: list[ComparedOutput]
    """The outputs are described as the baseline gave them."""
    results: list[StoredResult]


class ValueRow(Schema):
    """Values are text, so that a client whose numbers are doubles loses no digit."""

    index: list[int]
    expected: str
    actual: list[str]
    """There is one value for each of the devices."""
    wrong: list[bool]


class Values(Schema):
    devices: list[str]
    total: int
    """There are this many rows on all pages together."""
    start: int = 0
    """This many of them come before this page."""
    rows: list[ValueRow]


class PreviewRequest(Schema):
    device: str | None = None
    generate: Generate = Generate()


class OutputPreview(ComparedOutput):
    """Values are text, so that a client whose numbers are doubles loses no digit."""

    values: list[str]
    """These are the first 64, in row-major order."""
    minimum: str | None = None
    """The minimum and the maximum are of the finite values."""
    maximum: str | None = None
    not_finite: int = 0
    classes: list[str] | None = None
    """If the model has a label for each value, these are the best five, as `value:index:label`."""


class Preview(Schema):
    device: str
    """This device answered."""
    fallback_layers: int
    generated: dict[str, list[int]]
    """The inputs that were generated had these shapes."""
    outputs: list[OutputPreview]


class Box(Schema):
    """A layer, with its centre at (x, y)."""

    name: str
    op: str
    output: str
    """This is the type and shape of the layer's first output."""
    faulty: bool
    more_before: bool
    """Some layers that feed this one are left out of the drawing."""
    more_after: bool
    x: float
    y: float
    width: float
    height: float


class Drawing(Schema):
    boxes: list[Box]
    edges: list[list[tuple[float, float]]]
    """Each edge runs from a producer's centre, through its bends, to a user's centre."""


class Drawings(Schema):
    drawings: list[Drawing]
    """There is one drawing for each of the first twelve faults."""
