"""A diff with its tensors, in a folder. Files are named by position, never by a name from the model."""

import json
import re
from dataclasses import asdict
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np

from twinfer.runtime import npz
from twinfer.runtime.diff import EXPECTED, DiffReport, Tolerance
from twinfer.runtime.diff.compare import mismatches
from twinfer.runtime.diff.views import HeatMap, Histogram, Pair, parse_slice, slice_through
from twinfer.runtime.dtypes import DType
from twinfer.runtime.errors import InputError
from twinfer.runtime.triage.flakiness import count_repeats
from twinfer.service.datatypes import datatype_of
from twinfer.service.errors import NotFoundError
from twinfer.service.results.previews import spell_value
from twinfer.service.schemas.results import ValueRow, Values

PAGE = 16
_SUMMARY, _BASELINE = "diff.json", "baseline"


def store(folder: Path, report: DiffReport, tolerance: Tolerance | None, stamp: str = "", repeat: int = 1) -> None:
    """Write a diff into the folder. `stamp` tells the model's files from others that later take its name."""
    compared = [result for result in report.results if result.comparisons]
    # Of the devices that answered, only the baseline is compared with nothing.
    baseline = next((r.outputs for r in report.results if compared and r.status == "ok" and not r.comparisons), {})
    summary, step = report.summary(), min((result.step for result in compared), default=0)
    for n, name in enumerate(baseline):
        _save(folder / f"{_BASELINE}-{n}.npy", npz.storable(baseline[name]))
        for position, result in enumerate(report.results):
            if result.comparisons and not result.comparisons[n].disagreement:
                actual, expected = result.outputs[name], result.expected[name]
                if result.step != step:
                    _save(folder / f"{_BASELINE}{position}-{n}.npy", npz.storable(expected))
                _save(folder / f"actual{position}-{n}.npy", npz.storable(actual))
                _save(folder / f"wrong{position}-{n}.npy", mismatches(actual, expected, result.bounds[name]))
    for number, inputs in enumerate((report.inputs, *report.later_steps)):
        npz.save(folder / _name_inputs(number), {str(n): array for n, array in enumerate(inputs.values())})
    for entry, result in zip(summary["results"], report.results, strict=True):
        if result.comparisons and result.step != step:
            entry["shapes"] = [array.shape for array in result.expected.values()]
    outputs = [
        {"name": name, "datatype": datatype_of(DType.of(array)).name, "shape": array.shape}
        for name, array in baseline.items()
    ]
    record = {"summary": summary | {"outputs": outputs}, "tolerance": tolerance and asdict(tolerance)}
    (folder / _SUMMARY).write_text(json.dumps(record | {"stamp": stamp, "repeat": repeat}), encoding="utf-8")


def _name_inputs(step: int) -> str:
    return f"inputs{step or ''}.npz"


def _save(path: Path, array: np.ndarray) -> None:
    """Write a .npy file. Given a real file, NumPy writes by itself, and its error for a full disk has no errno."""
    with path.open("wb") as file:
        np.save(SimpleNamespace(write=file.write), array)


class StoredDiff:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        record = json.loads((folder / _SUMMARY).read_bytes())
        self.summary: dict[str, Any] = record["summary"]
        self.stamp: str = record["stamp"]
        self._repeat: int = record.get("repeat", 1)
        self.tolerance = Tolerance(**record["tolerance"]) if record["tolerance"] else None

    def steps(self) -> list[list[np.ndarray]]:
        """Return each step's inputs in the model's order, in the types that NumPy's files have."""
        steps = []
        for number in range(self.summary.get("steps", 1)):
            with np.load(self._folder / _name_inputs(number)) as arrays:
                steps.append(list(arrays.values()))
        return steps

    def repeat(self, device: str) -> int:
        """Return how many runs a triage should make to see what this device did: many, unless it was steady."""
        result: dict[str, Any] = next((r for r in self.summary["results"] if r["device"] == device), {})
        wrong, runs = result.get("mismatched_repeats", 0), result.get("repeats", 1)
        if result.get("status") != "ok":
            return self._repeat
        return count_repeats(wrong, runs) if 0 < wrong < runs else 1

    def expected(self) -> list[tuple[str, np.ndarray]]:
        """Return the caller's own outputs, if they were the baseline, in the types that NumPy's files have."""
        outputs = self.summary["outputs"] if self.summary["baseline"] == EXPECTED else []
        return [(output["name"], np.load(self._folder / f"{_BASELINE}-{n}.npy")) for n, output in enumerate(outputs)]

    def options(self, device: str) -> dict[str, str]:
        """Return the plugin options that a device ran with. A diff that an older release stored has none."""
        return next((r.get("options", {}) for r in self.summary["results"] if r["device"] == device), {})

    def heat_map(self, device: str, output: str, text: str | None = None) -> HeatMap:
        """Return the error map of a slice, by default the one through the worst element."""
        position, n = self._locate(device, output)
        pair, worst = self._pair(position, n), self.summary["results"][position]["comparisons"][n]["worst"]
        if text is None:
            text = slice_through(pair.wrong.shape, worst[0]["index"] if worst else [0] * pair.wrong.ndim)
        return pair.heat_map(text)

    def histogram(self, device: str, output: str) -> Histogram:
        return self._pair(*self._locate(device, output)).histogram()

    def values(
        self,
        device: str,
        output: str,
        start: int = 0,
        count: int = PAGE,
        mismatched: bool = False,
        pairs: bool = False,
        slice: str | None = None,
        index: str | None = None,
    ) -> Values:
        """Return a page of every device's values, this one's first.

        `mismatched` keeps the places that it got wrong, and `slice` those that an error map covers. With an `index`,
        the page starts at the first place that is not before it.
        """
        own, n = self._locate(device, output)
        results = self.summary["results"]
        step = results[own].get("step")
        compared = [at for at, result in enumerate(results) if _has_pair(result, n) and result.get("step") == step]
        sides = {position: self._pair(position, n) for position in dict.fromkeys([own, *compared])}
        expected = sides[own].expected
        if pairs and not is_pairable(self.summary["outputs"][n]):
            raise InputError(f"output {output!r} is not complex: it must be floats with a last dimension of 2")
        wrong = np.asarray(sides[own].wrong.any(-1) if pairs else sides[own].wrong)
        window = () if slice is None else parse_slice(slice, expected.shape)[0][: wrong.ndim]
        corner = [part.start for part in window] or [0] * wrong.ndim
        inside = np.asarray(wrong[window])
        chosen = inside if mismatched else np.broadcast_to(True, inside.shape)
        places = np.flatnonzero(chosen) if mismatched else range(chosen.size)
        if index is not None:
            start = _count_before(chosen, _read_index(index, wrong.shape), corner)

        def row(place: int) -> ValueRow:
            where = [int(n + first) for n, first in zip(np.unravel_index(place, chosen.shape), corner, strict=True)]

            def at(array: np.ndarray) -> np.ndarray:
                return np.asarray(array[tuple(where)]).reshape(-1)

            return ValueRow(
                index=where,
                expected=_text(at(expected)),
                actual=[_text(at(side.actual)) for side in sides.values()],
                wrong=[bool(at(side.wrong).any()) for side in sides.values()],
            )

        devices = [results[position]["device"] for position in sides]
        rows = [row(int(place)) for place in places[start : start + count]]
        return Values(devices=devices, total=len(places), start=start, rows=rows)

    def _locate(self, device: str, output: str) -> tuple[int, int]:
        for position, result in enumerate(self.summary["results"]):
            for n, comparison in enumerate(result["comparisons"]):
                if (result["device"], comparison["output"]) == (device, output):
                    if comparison["disagreement"]:
                        raise InputError(f"no elements could be compared: it has {comparison['disagreement']}")
                    return position, n
        raise NotFoundError(f"this diff compared no output {output[:200]!r} of a device {device[:200]!r}")

    def _pair(self, position: int, n: int) -> Pair:
        is_at_own_step = "shapes" in self.summary["results"][position]
        stems = (f"actual{position}", f"{_BASELINE}{position}" if is_at_own_step else _BASELINE, f"wrong{position}")
        return Pair(*(np.load(self._folder / f"{stem}-{n}.npy", mmap_mode="r") for stem in stems))


def _read_index(text: str, shape: tuple[int, ...]) -> tuple[int, ...]:
    parts = [part for part in re.split(r"[\s,]+", text.strip(" []()")) if part]
    if len(parts) != len(shape) or not all(re.fullmatch("[0-9]{1,18}", part) for part in parts):
        raise InputError(f"an index has one whole number for each axis of the shape {list(shape)}")
    index = tuple(map(int, parts))
    if any(n >= size for n, size in zip(index, shape, strict=True)):
        raise InputError(f"the index {list(index)} lies outside the shape {list(shape)}")
    return index


def _count_before(chosen: np.ndarray, index: tuple[int, ...], corner: list[int]) -> int:
    """Count the chosen places of a window that come before an index of the whole. The window starts at `corner`."""
    count = 0
    for place in (n - first for n, first in zip(index, corner, strict=True)):
        count += int(np.count_nonzero(chosen[: max(place, 0)]))
        if not 0 <= place < len(chosen):
            break
        chosen = chosen[place]
    return count


def is_pairable(output: dict[str, Any]) -> bool:
    return output["datatype"] in ("FP16", "BF16", "FP32", "FP64") and output["shape"][-1:] == [2]


def _has_pair(result: dict[str, Any], n: int) -> bool:
    return bool(result["comparisons"]) and not result["comparisons"][n]["disagreement"]


def _text(parts: np.ndarray) -> str:
    words = list(map(spell_value, parts))
    return words[0] if len(words) == 1 else f"({', '.join(words)})"
