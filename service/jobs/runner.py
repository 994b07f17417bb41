"""Runs jobs, reports on them, and keeps their number and their disk in bounds."""

import contextlib
import errno
import logging
import os
import shutil
import threading
import time
import uuid
import zipfile
import zlib
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from twinfer.runtime.diff.report import Verdict
from twinfer.runtime.errors import TwinferError
from twinfer.runtime.triage import Control, TriageResult
from twinfer.service import logs
from twinfer.service.errors import BusyError, ConflictError, NotFoundError, UnavailableError, message_of
from twinfer.service.jobs.folder import BUNDLE, DAMAGED, DELETED_SUFFIX, STOPPED, Claim, JobFolder, is_job_id
from twinfer.service.schemas.jobs import Job, JobProgress, Kind

MAX_WAITING = 32
MAX_KEPT: dict[Kind, int] = {"triage": 500, "probe": 50, "diff": 20, "mend": 5}
"""Few diffs are kept, since a diff keeps every tensor, and fewer mends, which keep a whole model."""

_RETRY_SECONDS = 0.5
_ORPHAN_SECONDS = 60
"""A folder with no record and no lock may be one that another replica is just making, unless it is this old."""
_MACHINE_WIDE = (errno.EMFILE, errno.ENFILE, errno.ENOMEM)
_SIGNS_OF_DAMAGE = (FileNotFoundError, EOFError, LookupError, ValueError, zipfile.BadZipFile, zlib.error)

logger = logging.getLogger(__name__)

Work = Callable[[Control, Path], TriageResult | Verdict]
"""A job's work is given the job's folder. What it writes under BUNDLE there is zipped."""


@dataclass
class _OwnJob:
    claim: Claim
    control: Control = field(default_factory=Control)
    ending: Job | None = None
    """This is how the job ended. It is known here before the disk has taken it."""


class Jobs:
    """This runs one job of each kind at a time. Every method blocks on the disk."""

    def __init__(self, models: Path) -> None:
        self._root = models / ".jobs"
        self._runners = {kind: ThreadPoolExecutor(1, kind) for kind in MAX_KEPT}
        self._ours: dict[str, _OwnJob] = {}
        self._lock = threading.Lock()
        self._closed = threading.Event()

    def submit(
        self, model: str | None, version: int | None, device: str, work: Work, kind: Kind = "triage", **about: Any
    ) -> Job:
        """Queue the work. `about` holds further fields of the job's record."""
        job = Job(
            id=uuid.uuid4().hex,
            kind=kind,
            model_name=model,
            model_version=None if version is None else str(version),
            device=device,
            created=time.time(),
            **about,
        )
        self._remove_oldest(kind)
        self.sweep()
        with self._lock:
            if len(self._ours) > MAX_WAITING:
                raise BusyError(f"{MAX_WAITING} jobs are already waiting")
            own = self._ours[job.id] = _OwnJob(Claim(JobFolder(self._root, job.id), job))
            self._runners[kind].submit(self._run, job.model_copy(), work, own)
        return job

    def get(self, job_id: str) -> Job:
        with _passing_faults():
            return self._read(job_id)

    def all(self) -> list[Job]:
        """Return the jobs, newest first. One that cannot be read at present is left out."""
        found = []
        with _passing_faults():
            for job_id in filter(is_job_id, self._list_names()):
                try:
                    found.append(self._read(job_id))
                except NotFoundError:
                    pass
                except OSError as error:
                    if error.errno in _MACHINE_WIDE:
                        raise
        return sorted(found, key=lambda job: -job.created)

    def cancel(self, job_id: str) -> Job:
        """Stop a job. One that is over stays as it is."""
        if not self.get(job_id).is_over:
            JobFolder(self._root, job_id).mark_cancelled()  # for the replica that runs it
            self._interrupt(job_id)
        return self.get(job_id)

    def delete(self, job_id: str) -> None:
        self.get(job_id)
        JobFolder(self._root, job_id).delete()
        self._interrupt(job_id)

    @contextlib.contextmanager
    def open_results(self, job_id: str, kind: Kind | None = None) -> Iterator[Path]:
        """Give the folder of a job that is done, and name the cause if the block finds its files damaged."""
        job = self.get(job_id)
        if job.state != "done" or kind not in (None, job.kind):
            wanted = f"results of a {kind}" if kind else "results"
            raise NotFoundError(f"job {job_id!r} has no {wanted}: it is a {job.kind} that is {job.state}")
        with _passing_faults():
            try:
                yield self._root / job_id
            except _SIGNS_OF_DAMAGE as error:
                self.get(job_id)  # it may have just been deleted
                logger.warning("the results of job %s cannot be read", job_id, exc_info=error)
                raise ConflictError(f"the stored results of job {job_id!r} are damaged; run it again") from None

    @contextlib.contextmanager
    def open_bundle(self, job_id: str, kind: Kind | None = None) -> Iterator[Path]:
        """Give the zip of a job that is done, as `open_results` gives its folder."""
        with self.open_results(job_id, kind) as folder:
            if not (bundle := folder / f"{BUNDLE}.zip").exists():
                raise NotFoundError(f"job {job_id!r} has no reproducer: it made none")
            zipfile.ZipFile(bundle).close()
            yield bundle

    def sweep(self) -> None:
        """Free the disk of what killed servers and unfinished deletions have left."""
        with contextlib.suppress(OSError):  # the next sweep tries again
            for name in self._list_names():
                with contextlib.suppress(OSError):
                    self._remove_litter(name)

    def close(self) -> None:
        self._closed.set()
        for job_id in list(self._ours):
            self._interrupt(job_id)
        for runner in self._runners.values():
            runner.shutdown(wait=False)

    def _remove_oldest(self, kind: Kind) -> None:
        with contextlib.suppress(OSError, UnavailableError):  # the next job's arrival tries again
            for job in [job for job in self.all() if job.is_over and job.kind == kind][MAX_KEPT[kind] :]:
                JobFolder(self._root, job.id).delete()

    def _list_names(self) -> list[str]:
        try:
            return os.listdir(self._root)
        except (FileNotFoundError, NotADirectoryError):
            return []

    def _read(self, job_id: str) -> Job:
        own = self._ours.get(job_id)
        job = JobFolder(self._root, job_id).read()
        return own.ending if own and own.ending else job

    def _remove_litter(self, name: str) -> None:
        if name.endswith(DELETED_SUFFIX):
            shutil.rmtree(self._root / name)
        elif is_job_id(name) and not (folder := JobFolder(self._root, name)).is_claimed():
            try:
                job = folder.read()
            except NotFoundError:
                if time.time() - folder.path.stat().st_mtime > _ORPHAN_SECONDS:
                    folder.delete()
            else:
                if job.state != "done" and job.error != DAMAGED:  # a damaged record may be a done job's
                    folder.discard_results()

    def _interrupt(self, job_id: str) -> None:
        if own := self._ours.get(job_id):
            own.control.cancel()

    def _run(self, job: Job, work: Work, own: _OwnJob) -> None:
        logs.request_id.set(job.id)
        try:
            _perform(job, work, own)
        except Exception as error:
            own.claim.folder.discard_results()  # first, as the record needs room on a disk that the work has filled
            self._note_failure(job, error, own)
        own.ending = job
        if not self._try_to_finish(own):
            threading.Thread(target=self._finish_later, args=[own], daemon=True).start()

    def _note_failure(self, job: Job, error: Exception, own: _OwnJob) -> None:
        if _is_unwanted(own.claim):
            job.state = "cancelled"
            return
        job.state = "failed"
        job.error = STOPPED if self._closed.is_set() else message_of(error)
        if not self._closed.is_set() and not isinstance(error, TwinferError):
            logger.error("job %s failed", job.id, exc_info=error)

    def _try_to_finish(self, own: _OwnJob) -> bool:
        """Write the job's ending and let go of it. Return False if the machine does not allow that now."""
        assert own.ending is not None
        try:
            if own.claim.is_deleted():
                own.claim.folder.delete()  # its work may have made the folder anew
            else:
                own.claim.write(own.ending, durably=True)
        except OSError:
            return False
        own.claim.release()
        del self._ours[own.ending.id]
        return True

    def _finish_later(self, own: _OwnJob) -> None:
        while not self._closed.wait(_RETRY_SECONDS):
            if self._try_to_finish(own):
                return


def _perform(job: Job, work: Work, own: _OwnJob) -> None:
    """Do the work, and put its progress and its outcome into the job."""
    folder = own.claim.folder.path

    def note_progress(stage: str, trials: int) -> None:
        if own.control.cancelled or _is_unwanted(own.claim):
            raise InterruptedError
        job.state = "running"
        job.progress = JobProgress(stage=stage, trials=trials)
        with contextlib.suppress(OSError):  # the work is worth more than the news of it
            own.claim.write(job)

    own.control.progress = note_progress
    note_progress("starting", 0)
    result = work(own.control, folder)
    if (folder / BUNDLE).exists():
        shutil.make_archive(str(folder / BUNDLE), "zip", folder / BUNDLE)
        shutil.rmtree(folder / BUNDLE, ignore_errors=True)
    if isinstance(result, TriageResult):
        note_progress("finished", result.trials)
        job.result = result
    else:
        note_progress("finished", job.progress.trials)
        job.verdict = result
    job.state = "done"


def _is_unwanted(claim: Claim) -> bool:
    """Tell whether the job has been cancelled or deleted. A disk that does not answer says neither."""
    try:
        return claim.is_deleted() or claim.folder.is_cancelled()
    except OSError:
        return False


@contextlib.contextmanager
def _passing_faults() -> Iterator[None]:
    """Turn the machine's failure to read into an error that asks the caller to try again."""
    try:
        yield
    except OSError as error:
        raise UnavailableError(f"the jobs' folder cannot be read at present: {error.strerror}") from None
