"""One job's folder: its record, the mark that cancels it, and its results.

Whoever runs a job holds a lock on its folder. An unfinished job whose lock is free has lost its server. The runner
writes the record through the locked descriptor, so a job whose work makes its deleted folder anew does not come back.
"""

import contextlib
import fcntl
import os
import re
import shutil
from functools import partial
from pathlib import Path

from twinfer.service.errors import NotFoundError
from twinfer.service.schemas.jobs import Job

BUNDLE = "repro"
STOPPED = "the server stopped before the job had finished"
DAMAGED = "the job's record on disk is damaged, so nothing more is known of it"
DELETED_SUFFIX = ".deleted"

_RECORD = "job.json"
_DRAFT = "job.json.partial"
_CANCEL = "cancel"


def is_job_id(text: str) -> bool:
    return re.fullmatch("[0-9a-f]{32}", text) is not None


class JobFolder:
    def __init__(self, root: Path, job_id: str) -> None:
        if not is_job_id(job_id):
            raise NotFoundError(f"there is no job {job_id[:100]!r}")
        self.path = root / job_id

    def read(self) -> Job:
        """Return the job as it stands. Raise OSError if the machine fails to read it, which says nothing of the job."""
        job_id = self.path.name
        try:
            is_claimed = self.is_claimed()  # first, since a job writes its ending before it lets go
            job = Job.model_validate_json((self.path / _RECORD).read_bytes())
        except (FileNotFoundError, NotADirectoryError):
            raise NotFoundError(f"there is no job {job_id!r}") from None
        except (ValueError, IsADirectoryError):
            created = (self.path / _RECORD).stat().st_mtime
            return Job(
                id=job_id,
                state="failed",
                error=DAMAGED,
                created=created,
                model_name=None,
                model_version=None,
                device="",
            )
        job.id = job_id  # a copied folder must not stand for the original
        if not job.is_over and self.is_cancelled():
            job.state = "cancelled"
        elif not job.is_over and not is_claimed:
            job.state = "failed"
            job.error = STOPPED
        return job

    def is_claimed(self) -> bool:
        descriptor = os.open(self.path, os.O_RDONLY | os.O_DIRECTORY)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
        finally:
            os.close(descriptor)
        return False

    def is_cancelled(self) -> bool:
        return (self.path / _CANCEL).exists()

    def mark_cancelled(self) -> None:
        with contextlib.suppress(FileNotFoundError):  # it has been deleted meanwhile
            (self.path / _CANCEL).touch()

    def discard_results(self) -> None:
        """Remove what the work wrote, as far as the machine allows now. A later sweep removes the rest."""
        with contextlib.suppress(OSError):
            for path in self.path.iterdir():
                if path.is_dir():
                    shutil.rmtree(path, ignore_errors=True)
                elif path.name not in (_RECORD, _CANCEL):
                    path.unlink(missing_ok=True)

    def delete(self) -> None:
        """Make the job vanish in one step, and then remove its files. A later sweep removes any that stay."""
        deleted = self.path.with_suffix(DELETED_SUFFIX)
        shutil.rmtree(deleted, ignore_errors=True)
        with contextlib.suppress(FileNotFoundError):
            self.path.rename(deleted)
        shutil.rmtree(deleted, ignore_errors=True)


class Claim:
    """A claim makes a new job's folder, and holds its lock until it is released."""

    def __init__(self, folder: JobFolder, job: Job) -> None:
        self.folder = folder
        with contextlib.ExitStack() as undo:
            folder.path.mkdir(parents=True)
            undo.callback(folder.path.rmdir)  # unlike rmtree, this needs no free descriptor
            self._descriptor = os.open(folder.path, os.O_RDONLY)
            undo.callback(os.close, self._descriptor)
            undo.callback((folder.path / _DRAFT).unlink, missing_ok=True)
            fcntl.flock(self._descriptor, fcntl.LOCK_EX)
            self.write(job)
            undo.pop_all()

    def is_deleted(self) -> bool:
        try:
            return not os.path.samestat(os.fstat(self._descriptor), self.folder.path.stat())
        except FileNotFoundError:
            return True

    def write(self, job: Job, durably: bool = False) -> None:
        opener = partial(os.open, mode=0o666, dir_fd=self._descriptor)
        with open(_DRAFT, "w", encoding="utf-8", opener=opener) as file:
            file.write(job.model_dump_json())
            if durably:
                file.flush()
                os.fsync(file.fileno())
        os.replace(_DRAFT, _RECORD, src_dir_fd=self._descriptor, dst_dir_fd=self._descriptor)

    def release(self) -> None:
        os.close(self._descriptor)
