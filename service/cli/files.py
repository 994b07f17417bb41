"""Turns the command line's tensors and shapes into a request."""

from __future__ import annotations

import itertools
import re
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from twinfer.runtime.analysis.signature import Signature, TensorSpec
from twinfer.runtime.devices.base import Progress
from twinfer.runtime.diff import DiffReport, DiffRequest, diff
from twinfer.runtime.diff.generate import generate
from twinfer.runtime.diff.request import MAX_STEPS, REFERENCE
from twinfer.runtime.errors import InputError
from twinfer.runtime.frameworks import find_framework
from twinfer.runtime.triage import TriageResult, triage
from twinfer.runtime.workers import DisposableWorkers, ModelFiles
from twinfer.service.cli.terminal import complain
from twinfer.service.models.folders import VersionFiles

_STEP_INPUT = re.compile(r"step([0-9]{1,9})/(.+)", re.DOTALL)


class OpenModel:
    baseline = REFERENCE
    """Devices are compared with this one, unless the user names another."""

    def __init__(self, xml: Path, weights: Path | None) -> None:
        if xml.is_dir():
            xml = VersionFiles.at(xml).pair.xml
        if find_framework(xml):
            raise ask_for_ir(xml)
        self.path, self._weights = xml, weights
        self.graph = self.files.read()
        for warning in self.graph.warnings:
            complain("warning", warning)
        self.signature = Signature.of(self.graph)

    @property
    def files(self) -> ModelFiles:
        return ModelFiles(self.path, self._weights)

    def diff(self, request: DiffRequest, workers: DisposableWorkers, progress: Progress) -> DiffReport:
        return diff(self.files, request, workers, progress, self.signature)

    def triage(self, request: DiffRequest, workers: DisposableWorkers, bundle: Path, **options: Any) -> TriageResult:
        return triage(self.graph, request, workers, bundle, **options)

    def request(
        self,
        inputs: Sequence[str] | None,
        shapes: Sequence[str] | None,
        seed: int,
        expected: Sequence[str] | None = None,
        steps: int | None = None,
    ) -> DiffRequest:
        signature = self.signature
        by_step = _group_by_step(_tensors(inputs or (), signature.inputs), signature)
        listed = [signature.convert_inputs(tensors) for tensors in by_step]
        is_listed = len(listed) > 1
        if is_listed and steps:
            listed = listed[:steps] + [[]] * (steps - len(listed))
        return DiffRequest(
            inputs=() if is_listed else listed[0],
            steps=listed if is_listed else steps,
            expected=signature.convert_outputs(_tensors(expected or (), signature.outputs)),
            shapes=dict(_shape(text, position, signature.inputs) for position, text in enumerate(shapes or ())),
            seed=seed,
        )

    def inputs(self, inputs: Sequence[str] | None, shapes: Sequence[str] | None, seed: int) -> list[np.ndarray]:
        """Return all the inputs in the model's order, generating those that were left out."""
        request = self.request(inputs, shapes, seed)
        if isinstance(request.steps, Sequence):
            complain("warning", f"the inputs are of {len(request.steps)} steps, and only the first is run")
            request = replace(request, inputs=request.steps[0], steps=None)
        return generate(self.graph, *request.given(self.signature), seed)


def ask_for_ir(source: Path) -> InputError:
    return InputError(f"this command takes an IR, which `twinfer convert {source.name} -o MODEL.xml` writes")


def name_step_inputs(report: DiffReport) -> dict[str, np.ndarray]:
    """Return a diff's inputs under the names that `--input` reads: NAME for the first step, then step1/NAME."""
    later = enumerate(report.later_steps, 1)
    return report.inputs | {f"step{n}/{name}": array for n, inputs in later for name, array in inputs.items()}


def _group_by_step(
    tensors: Iterable[tuple[str, np.ndarray]], signature: Signature
) -> list[list[tuple[str, np.ndarray]]]:
    own = {name for spec in signature.inputs for name in (spec.name, *spec.aliases)}
    steps: list[list[tuple[str, np.ndarray]]] = [[]]
    for name, array in tensors:
        match = None if name in own else _STEP_INPUT.fullmatch(name)
        if (number := int(match[1]) if match else 0) >= MAX_STEPS:
            raise InputError(f"{name!r} is of step {number}, but a sequence has at most {MAX_STEPS} steps")
        steps += [[] for _ in range(len(steps), number + 1)]
        steps[number].append((match[2] if match else name, array))
    return steps


def _default_name(position: int, specs: Sequence[TensorSpec], text: str) -> str:
    if position >= len(specs):
        raise InputError(f"{text!r} has no name, and the model has only {len(specs)} such tensors")
    return specs[position].name


def _tensors(arguments: Sequence[str], specs: Sequence[TensorSpec]) -> Iterator[tuple[str, np.ndarray]]:
    for position, text in enumerate(arguments):
        name, _, path = ("", "", text) if Path(text).is_file() or "=" not in text else text.partition("=")
        loaded = _load(path)
        if isinstance(loaded, np.ndarray):
            yield name or _default_name(position, specs, text), loaded
        elif not loaded:
            raise InputError(f"{path} holds no arrays")
        elif not name:
            yield from loaded.items()
        elif name in loaded or len(loaded) == 1:
            yield name, loaded.get(name, next(iter(loaded.values())))
        else:
            raise InputError(f"{path} holds no {name!r}; it holds {', '.join(loaded)}")


def _load(path: str) -> np.ndarray | dict[str, np.ndarray]:
    try:
        with open(path, "rb") as file:
            loaded = np.load(file, allow_pickle=False)
            return loaded if isinstance(loaded, np.ndarray) else dict(loaded)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror or error}") from None
    except (ValueError, EOFError, zipfile.BadZipFile):
        raise InputError(f"{path} is not a whole .npy or .npz file of numbers or strings") from None


def _shape(text: str, position: int, specs: Sequence[TensorSpec]) -> tuple[str, list[int]]:
    name, _, sizes = text.rpartition("=")
    try:
        shape = [int(size) for size in sizes.strip("[]() ").replace("x", ",").split(",") if size.strip()]
    except ValueError:
        raise InputError(f"{text!r} is not a shape; write one like x=1,3,224,224") from None
    return name or _default_name(position, specs, text), shape


def new_folder(asked: Path | None, stem: str) -> Path:
    """Return the folder for results, without making it. Earlier results are never overwritten."""
    if asked is None:
        names = itertools.chain([stem], (f"{stem}-{n}" for n in itertools.count(2)))
        return next(path for path in map(Path, names) if not path.exists())
    if asked.exists() and (not asked.is_dir() or any(asked.iterdir())):
        raise InputError(f"{asked} is already there, and is not an empty folder")
    return asked
