"""Jobs, and the requests that start them."""

from typing import Annotated, Literal

from pydantic import Field

from twinfer.runtime.diff.report import Verdict
from twinfer.runtime.triage import DEFAULT_BUDGET, TriageResult
from twinfer.service.schemas.diff import DiffRequest
from twinfer.service.schemas.tensors import Count, Schema

Kind = Literal["triage", "diff", "probe"]
Budget = Annotated[float, Field(gt=0, le=86400)]


class TriageOptions(Schema):
    budget: Budget = DEFAULT_BUDGET
    """The whole job gets this many seconds. When they are spent, the result is the best so far."""
    synthetic: bool = False
    """Give the reproducer made-up weights, inputs and names."""


class TriageRequest(TriageOptions, DiffRequest):
    """A diff's request, with one device. Its `timeout` is for each trial on that device."""


class TriageOfDiff(TriageOptions):
    device: str


class ProbeRequest(Schema):
    device: str
    ops: list[str] = Field(default=[], max_length=1000)
    """By default all ops are probed, and likewise all types."""
    types: list[str] = Field(default=[], max_length=1000)
    random_graphs: Annotated[Count, Field(le=100_000)] = 0
    seed: Count = 0
    every: Annotated[Count, Field(ge=1, le=100_000)] = 1
    """Take only every Nth case."""
    budget: Budget = DEFAULT_BUDGET
    """After this many seconds, the cases that have run are reported."""


class JobProgress(Schema):
    stage: str = "queued"
    trials: int = 0
    """The device has compiled this many graphs so far."""


class Job(Schema):
    id: str
    kind: Kind = "triage"
    state: Literal["queued", "running", "done", "failed", "cancelled"] = "queued"
    model_name: str | None
    """A probe has no model."""
    model_version: str | None
    device: str
    created: float
    """The time of creation is in seconds since 1970."""
    progress: JobProgress = JobProgress()
    result: TriageResult | None = None
    """Only a finished triage has a result."""
    verdict: Verdict | None = None
    """A finished diff or probe has a verdict; its results have routes of their own."""
    error: str | None = None

    @property
    def is_over(self) -> bool:
        return self.state not in ("queued", "running")


class JobList(Schema):
    jobs: list[Job]
