"""A job's page as one file: the console itself, with the replies that its views would ask a server for."""

import base64
import itertools
import json
import os
import re
import secrets
import shutil
import tempfile
import time
from dataclasses import asdict
from pathlib import Path
from typing import Any

from pydantic_core import to_jsonable_python

from twinfer.runtime.diff import DiffReport
from twinfer.runtime.diff.report import json_safe
from twinfer.runtime.diff.views import WORST, slice_through
from twinfer.runtime.graph import Graph
from twinfer.runtime.mend import MendResult
from twinfer.runtime.probe import ProbeReport
from twinfer.runtime.triage import Fault, TriageResult
from twinfer.service.console import assets
from twinfer.service.results import bundles
from twinfer.service.results.drawing import draw_faults
from twinfer.service.results.stored_diff import PAGE, StoredDiff, is_pairable, store
from twinfer.service.schemas.jobs import Job

_ID = "saved"
_PAIRS_SHOWN = 12
_PAGES_SHOWN = 4
_LARGEST_ZIP = 16 << 20
_NAMELESS = re.compile(r"(openvino_)?model|[0-9]+|(fp|int)[0-9]+(-int[0-9]+)?|onnx", re.IGNORECASE)
"""Exporters and model stores give these names to the files and the folders of any model."""


def _name_model(model: Path) -> str:
    """Return the name of a model's file or folder or, if any model might have that, of the nearest folder above."""
    model = Path(os.path.abspath(model))
    names = [model.name if model.is_dir() else model.stem, *(folder.name for folder in model.parents)]
    return next((name for name in names if name and not _NAMELESS.fullmatch(name)), names[0])


def write_diff(path: Path, model: Path, report: DiffReport) -> None:
    devices = ", ".join(result.device for result in report.results if result.device != report.baseline)
    page = _Page(kind="diff", model_name=_name_model(model), device=devices, verdict=report.verdict)
    with tempfile.TemporaryDirectory(prefix="twinfer-") as folder:
        store(Path(folder), report, None)
        stored = StoredDiff(Path(folder))
        page.add("/diff", stored.summary)
        outputs = {output["name"]: output for output in stored.summary["outputs"]}
        pairs = [(result, c) for result in report.results for c in result.comparisons if not c.disagreement]
        for result, comparison in sorted(pairs, key=lambda pair: pair[1].match)[:_PAIRS_SHOWN]:
            output = outputs[comparison.output] | {"shape": list(result.expected[comparison.output].shape)}
            _add_output(page, stored, result.device, output, [worst.index for worst in comparison.worst])
    page.write(path, plots=True)


def _add_output(
    page: "_Page", stored: StoredDiff, device: str, output: dict[str, Any], worst: list[tuple[int, ...]]
) -> None:
    which, shape = {"device": device, "output": output["name"]}, output["shape"]
    if 0 in shape:
        return
    page.add("/diff/histogram", stored.histogram(**which), **which)
    places: list[Any] = [*(worst or [(0,) * len(shape)]), [WORST] * len(shape)]
    slices = list(dict.fromkeys(slice_through(shape, place) for place in places))
    for text in slices:
        page.add("/diff/heatmap", stored.heat_map(**which, text=text), **which, slice=text)
    choices = itertools.product([*slices, None], {False, bool(worst)}, {False, is_pairable(output)})
    for part, mismatched, pairs in choices:
        asked: dict[str, Any] = which | {"slice": part, "mismatched": mismatched, "pairs": pairs}
        found = stored.values(**asked, count=_PAGES_SHOWN * PAGE)
        for start in range(0, len(found.rows) or 1, PAGE):
            shown = found.model_copy(update={"start": start, "rows": found.rows[start : start + PAGE]})
            page.add("/diff/values", shown, **asked, start=start)


def write_triage(path: Path, model: Path, graph: Graph, result: TriageResult, bundle: Path) -> None:
    page = _Page(kind="triage", model_name=_name_model(model), device=result.device, result=result)
    page.add("/graph", draw_faults(graph, result.faults))
    page.add_bundle(bundle, result.faults)
    page.write(path, plots=bool(result.depth))


def write_mend(path: Path, model: Path, result: MendResult) -> None:
    page = _Page(kind="mend", model_name=_name_model(model), device=result.device)
    page.add("/mend", json_safe(asdict(result)))
    page.write(path, plots=False)


def write_probe(path: Path, report: ProbeReport, folder: Path) -> None:
    page = _Page(kind="probe", model_name=None, device=report.device["id"])
    page.add("/probe", asdict(report))
    page.add_bundle(folder, [group.fault for group in report.groups])
    page.write(path, plots=False)


class _Page:
    def __init__(self, **job: Any) -> None:
        self._replies: list[dict[str, Any]] = []
        self.add("", Job(id=_ID, state="done", model_version=None, created=time.time(), **job))

    def add(self, tail: str, reply: Any, **query: Any) -> None:
        self._replies.append({"path": f"v2/jobs/{_ID}{tail}", "query": query, "reply": to_jsonable_python(reply)})

    def add_bundle(self, bundle: Path, faults: list[Fault]) -> None:
        for folder in dict.fromkeys(fault.reproducer for fault in faults if fault.reproducer):
            with tempfile.TemporaryDirectory(prefix="twinfer-") as scratch:
                archive = Path(shutil.make_archive(f"{scratch}/repro", "zip", bundle / folder))
                self.add("/report.md", bundles.read(archive, "report.md").decode(), folder=folder)
                if archive.stat().st_size <= _LARGEST_ZIP:
                    self.add("/repro.zip", base64.b64encode(archive.read_bytes()).decode(), folder=folder)

    def write(self, path: Path, plots: bool) -> None:
        nonce, files = secrets.token_hex(16), assets.files()

        def element(tag: str, text: str, attributes: str = "") -> str:
            return f'<{tag} nonce="{nonce}"{attributes}>{text}</{tag}>'

        policy = assets.policy(f"'nonce-{nonce}'", "'none'")
        modules = {f"twinfer/{file.name}": _module_url(file) for file in sorted(assets.STATIC.glob("*.js"))}
        head = [
            f'<meta http-equiv="Content-Security-Policy" content="{policy}">',
            element("style", files["console.css"].read_text(encoding="utf-8")),
            element("script", _embedded(self._replies), ' type="application/json" id="saved"'),
            element("script", _embedded({"imports": modules}), ' type="importmap"'),
            element("script", 'import "twinfer/main.js";', ' type="module"'),
            element("script", files["plotly.js"].read_text(encoding="utf-8")) if plots else "",
        ]
        path.write_text(assets.page("\n".join(head)), encoding="utf-8")


def _embedded(document: Any) -> str:
    """Return JSON in which no name can end its element."""
    return json.dumps(document, separators=(",", ":")).replace("<", "\\u003c")


def _module_url(file: Path) -> str:
    """A data: URL has no folder for relative imports, so they go through the import map."""
    source = re.sub(rb'from "\./', b'from "twinfer/', file.read_bytes())
    return "data:text/javascript;base64," + base64.b64encode(source).decode()
