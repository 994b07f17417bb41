"""Long work, kept on disk as <models>/.jobs/<id>/, so that it is seen after a restart and by every replica.

Whoever runs a job holds a lock on its folder. An unfinished job whose lock is free has lost its server.
"""

import contextlib
import fcntl
import logging
import os
import re
import shutil
import threading
import time
import uuid
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from twinfer.runtime.diff.report import Verdict
from twinfer.runtime.errors import TwinferError
from twinfer.runtime.triage import Control, TriageResult
from twinfer.service.errors import BusyError, NotFoundError, message_of
from twinfer.service.schemas.jobs import Job, JobProgress, Kind

MAX_WAITING = 32
MAX_KEPT: dict[Kind, int] = {"triage": 500, "probe": 50, "diff": 20}
"""A diff keeps every tensor."""
BUNDLE = "repro"

_RECORD, _CANCEL = "job.json", "cancel"
_STOPPED = "the server stopped before the job had finished"

logger = logging.getLogger(__name__)

Work = Callable[[Control, Path], TriageResult | Verdict]
"""Given the job's folder. What it writes under BUNDLE there is zipped."""


class Jobs:
    """Runs one job of each kind at a time. Every method blocks on the disk."""

    def __init__(self, models: Path) -> None:
        self._root = models / ".jobs"
        self._runners = {kind: ThreadPoolExecutor(1, kind) for kind in MAX_KEPT}
        self._ours: dict[str, Control] = {}
        self._lock = threading.Lock()
        self._closed = False

    def submit(self, model: str | None, version: int | None, device: str, work: Work, kind: Kind = "triage") -> Job:
        job = Job(
            id=uuid.uuid4().hex,
            kind=kind,
            model_name=model,
            model_version=None if version is None else str(version),
            device=device,
            created=time.time(),
        )
        with self._lock, contextlib.ExitStack() as held:
            if len(self._ours) > MAX_WAITING:
                raise BusyError(f"{MAX_WAITING} jobs are already waiting")
            (folder := self._root / job.id).mkdir(parents=True)
            held.callback(os.close, claim := os.open(folder, os.O_RDONLY))
            fcntl.flock(claim, fcntl.LOCK_EX)
            self._write(job)
            self._ours[job.id] = Control()
            self._runners[kind].submit(self._run, job.model_copy(), work, held.pop_all())
        for old in [old for old in self.all() if old.is_over and old.kind == kind][MAX_KEPT[kind] :]:
            shutil.rmtree(self._root / old.id, ignore_errors=True)
        return job

    def get(self, job_id: str) -> Job:
        if not re.fullmatch("[0-9a-f]{32}", job_id):
            raise NotFoundError(f"there is no job {job_id[:100]!r}")
        folder = self._root / job_id
        try:
            is_claimed = _is_claimed(folder)  # first, since a job writes its ending before it lets go
            job = Job.model_validate_json((folder / _RECORD).read_bytes())
        except (OSError, ValueError):
            raise NotFoundError(f"there is no job {job_id!r}") from None
        if not job.is_over and (folder / _CANCEL).exists():
            job.state = "cancelled"
        elif not job.is_over and not is_claimed:
            job.state, job.error = "failed", _STOPPED
        return job

    def all(self) -> list[Job]:
        """Newest first."""
        found = []
        for folder in self._root.glob("*"):
            with contextlib.suppress(NotFoundError):
                found.append(self.get(folder.name))
        return sorted(found, key=lambda job: -job.created)

    def cancel(self, job_id: str) -> Job:
        """A job that is over stays as it is."""
        if not self.get(job_id).is_over:
            (self._root / job_id / _CANCEL).touch()  # for the replica that runs it
            if control := self._ours.get(job_id):
                control.cancel()
        return self.get(job_id)

    def delete(self, job_id: str) -> None:
        self.cancel(job_id)
        shutil.rmtree(self._root / job_id, ignore_errors=True)

    def bundle(self, job_id: str) -> Path:
        job, path = self.get(job_id), self._root / job_id / f"{BUNDLE}.zip"
        if job.state != "done" or not path.exists():
            reason = "it made none" if job.state == "done" else f"it is {job.state}"
            raise NotFoundError(f"job {job_id!r} has no reproducer: {reason}")
        return path

    def results(self, job_id: str, kind: Kind) -> Path:
        """The folder of a job of this kind that is done."""
        if (job := self.get(job_id)).kind != kind or job.state != "done":
            raise NotFoundError(f"job {job_id!r} has no results of a {kind}: it is a {job.kind} that is {job.state}")
        return self._root / job_id

    def close(self) -> None:
        self._closed = True
        for control in list(self._ours.values()):
            control.cancel()
        for runner in self._runners.values():
            runner.shutdown(wait=False)

    def _run(self, job: Job, work: Work, held: contextlib.ExitStack) -> None:
        folder, control = self._root / job.id, self._ours[job.id]

        def progress(stage: str, trials: int) -> None:
            if control.cancelled or (folder / _CANCEL).exists():
                raise InterruptedError
            job.state, job.progress = "running", JobProgress(stage=stage, trials=trials)
            self._write(job)

        with held:
            try:
                control.progress = progress
                progress("starting", 0)
                result = work(control, folder)
                if (folder / BUNDLE).exists():
                    shutil.make_archive(str(folder / BUNDLE), "zip", folder / BUNDLE)
                if isinstance(result, TriageResult):
                    progress("finished", result.trials)
                    job.state, job.result = "done", result
                else:
                    progress("finished", job.progress.trials)
                    job.state, job.verdict = "done", result
            except Exception as error:
                self._note_failure(job, error)
            shutil.rmtree(folder / BUNDLE, ignore_errors=True)
            with contextlib.suppress(OSError):  # it was deleted; or the disk is full, and it will read as failed
                self._write(job, durably=True)
            del self._ours[job.id]

    def _note_failure(self, job: Job, error: Exception) -> None:
        folder = self._root / job.id
        if (folder / _CANCEL).exists() or not (folder / _RECORD).exists():
            job.state = "cancelled"
            return
        job.state, job.error = "failed", _STOPPED if self._closed else message_of(error)
        if not self._closed and not isinstance(error, TwinferError):
            logger.error("job %s failed", job.id, exc_info=error)

    def _write(self, job: Job, durably: bool = False) -> None:
        with (draft := self._root / job.id / f"{_RECORD}.partial").open("w", encoding="utf-8") as file:
            file.write(job.model_dump_json())
            if durably:
                file.flush()
                os.fsync(file.fileno())
        draft.replace(draft.with_name(_RECORD))


def _is_claimed(folder: Path) -> bool:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    finally:
        os.close(descriptor)
    return False
