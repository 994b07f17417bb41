"""Triage, and the jobs that run it."""

from typing import Annotated, Literal

from pydantic import Field

from twinfer.runtime.triage import DEFAULT_BUDGET, TriageResult
from twinfer.service.schemas.diff import DiffRequest
from twinfer.service.schemas.tensors import Schema


class TriageRequest(DiffRequest):
    """A diff's request, with one device. Its `timeout` is for each trial on that device."""

    budget: Annotated[float, Field(gt=0, le=86400)] = DEFAULT_BUDGET
    """Seconds for the whole job. When they are spent, the result is the best so far."""
    synthetic: bool = False
    """Give the reproducer made-up weights, inputs and names."""


class JobProgress(Schema):
    stage: str = "queued"
    trials: int = 0
    """How many graphs the device has compiled so far."""


class Job(Schema):
    id: str
    state: Literal["queued", "running", "done", "failed", "cancelled"] = "queued"
    model_name: str
    model_version: str
    device: str
    created: float
    """In seconds since 1970."""
    progress: JobProgress = JobProgress()
    result: TriageResult | None = None
    error: str | None = None

    @property
    def is_over(self) -> bool:
        return self.state not in ("queued", "running")


class JobList(Schema):
    jobs: list[Job]
