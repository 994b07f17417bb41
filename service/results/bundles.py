"""Parts of a zipped bundle. A folder is a fault's `reproducer`, and is only ever matched against the zip's names."""

import io
import zipfile
from pathlib import Path, PurePosixPath

from twinfer.service.errors import NotFoundError


def read(bundle: Path, name: str, folder: str = ".") -> bytes:
    with zipfile.ZipFile(bundle) as archive:
        try:
            return archive.read(str(PurePosixPath(folder, name)))
        except KeyError:
            raise NotFoundError(f"the bundle has no {name} in the folder {folder[:200]!r}") from None


def part(bundle: Path, folder: str) -> bytes:
    """Return a zip of one folder's files."""
    prefix, buffer = f"{folder}/", io.BytesIO()
    with zipfile.ZipFile(bundle) as whole, zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        names = [name for name in whole.namelist() if name.startswith(prefix) and not name.endswith("/")]
        if not names:
            raise NotFoundError(f"the bundle has no folder {folder[:200]!r}")
        for name in names:
            archive.writestr(name.removeprefix(prefix), whole.read(name))
    return buffer.getvalue()
