"""Jobs, and the requests that start them."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal

from pydantic import Field

from twinfer.runtime.diff.report import Verdict
from twinfer.runtime.triage import DEFAULT_BUDGET, TriageResult
from twinfer.service.schemas.diff import DiffRequest
from twinfer.service.schemas.tensors import Count, Schema

Kind = Literal["triage", "diff", "probe", "mend"]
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


class MendOfDiff(Schema):
    device: str
    budget: Budget = DEFAULT_BUDGET
    """The search gets this many seconds, after which the best so far is used."""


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
    """A finished diff, probe or mend has a verdict; its results have routes of their own."""
    error: str | None = None
    request: dict[str, Any] | None = None
    """The job was asked this, tensors aside. A job that an older release stored has none."""
    brought: list[str] = Field(default=[])
    """These are the names of the files and the tensors that came with the request."""
    origin: str | None = None
    """The job went on from the diff with this id."""
    model_stamp: str | None = None
    """This tells the model's files from others that later take its name and version."""
    model_is_current: bool | None = None
    """The name and the version still stand for the files that the job ran. This is null where it is not known."""

    @property
    def is_over(self) -> bool:
        return self.state not in ("queued", "running")


class JobList(Schema):
    jobs: list[Job]


def describe_request(asked: DiffRequest, files: Sequence[str] = ()) -> dict[str, Any]:
    """Return the fields in which a job remembers what it was asked."""
    steps = asked.steps if isinstance(asked.steps, list) else []
    tensors = [*asked.inputs, *(tensor for step in steps for tensor in step.inputs), *asked.expected]
    settings = asked.model_dump(exclude={"inputs", "expected", *(["steps"] if steps else [])}, exclude_unset=True)
    brought = [*files, *dict.fromkeys(tensor.name for tensor in tensors)]
    return {"request": settings | ({"steps": len(steps)} if steps else {}), "brought": brought}
