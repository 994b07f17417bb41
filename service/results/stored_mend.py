"""A mend of a served model, with its result and the mended model in a folder."""

import json
import tempfile
import zipfile
from dataclasses import asdict, replace
from pathlib import Path

from twinfer.runtime.adaptation.source import ServedFiles
from twinfer.runtime.diff import DiffRequest
from twinfer.runtime.diff.report import Verdict, json_safe
from twinfer.runtime.ir.writer import write_model
from twinfer.runtime.mend import mend
from twinfer.runtime.triage import Control
from twinfer.runtime.workers import DisposableWorkers, ModelFiles

RESULT, ARCHIVE = "mend.json", "mended.zip"


def mend_into(
    folder: Path, source: ServedFiles, request: DiffRequest, workers: DisposableWorkers, budget: float, control: Control
) -> Verdict:
    """Mend the model as it is served, and return whether the written model matches."""
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        files, mended = source.files(), Path(scratch, "mended.xml")
        model = ModelFiles(files["model.xml"], files.get("model.bin"))
        if source.options:  # the diff ran the graph with these applied
            write_model(source.read(), served := Path(scratch, "served.xml"))
            model = ModelFiles(served)
        result = mend(model, request, workers, mended, budget=budget, control=control)
        if result.output:
            result = replace(result, output=ARCHIVE)
            with zipfile.ZipFile(folder / ARCHIVE, "w", strict_timestamps=False) as archive:
                for file in filter(Path.exists, (mended, mended.with_suffix(".bin"))):
                    archive.write(file, file.name)
            if source.options:
                result.notes.append("The model's options, such as its shapes and layouts, are part of the written one.")
    (folder / RESULT).write_text(json.dumps(json_safe(asdict(result))), encoding="utf-8")
    return "match" if result.output else "error" if result.outcome == "error" else "mismatch"
