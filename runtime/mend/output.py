"""The files of a mended model. They are written as a draft, and take their names once they are proved."""

from __future__ import annotations

import contextlib
import tempfile
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path

from twinfer.runtime.errors import InputError
from twinfer.runtime.ir.marking import copy_with_marks
from twinfer.runtime.ir.writer import write_model
from twinfer.runtime.triage.precision import mark_precise
from twinfer.runtime.workers import ModelFiles


@dataclass
class Draft:
    source: ModelFiles
    target: Path
    folder: Path
    revision: int = 0

    @staticmethod
    @contextlib.contextmanager
    def open(source: ModelFiles, target: Path) -> Iterator[Draft]:
        """Refuse a target that would cost the user a file, before any work is done."""
        _check_target(source, target)
        with tempfile.TemporaryDirectory(prefix=".twinfer-", dir=target.parent) as folder:
            yield Draft(source, target, Path(folder))

    def write(self, names: Collection[str]) -> ModelFiles:
        """Write the model with these layers marked. An IR of version 10 has no marks, and so becomes version 11."""
        xml, files = self.folder / self.target.name, self.source.files()
        if not copy_with_marks(files["model.xml"], files.get("model.bin"), names, xml):
            write_model(mark_precise(self.source.read(), names), xml)
        self.revision += 1
        return ModelFiles(xml, revision=str(self.revision))

    def publish(self) -> None:
        for path in (self.target.with_suffix(".bin"), self.target):
            if (draft := self.folder / path.name).exists():
                draft.replace(path)


def _check_target(source: ModelFiles, target: Path) -> None:
    if target.suffix.lower() != ".xml":
        raise InputError(f"the output {target} must end in .xml; its weights go beside it in a .bin")
    if not target.parent.is_dir():
        raise InputError(f"there is no folder {target.parent}")
    weights = target.with_suffix(".bin")
    for path in (target, weights):
        if path.is_dir():
            raise InputError(f"{path} is a folder")
        if path.exists() and any(path.samefile(own) for own in source.files().values()):
            raise InputError(f"{path} is a file of the model itself, which is never overwritten; choose another name")
    if weights.exists() and not target.exists():
        raise InputError(f"{weights} is already there, and may be another model's weights; choose another name")
