"""The library's diff and triage, of an IR, a framework's file or a PyTorch module."""

from __future__ import annotations

import contextlib
import os
import warnings
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from twinfer.runtime import diff as diffing
from twinfer.runtime import triage as triaging
from twinfer.runtime.analysis.signature import Signature
from twinfer.runtime.conversion.diff import diff_source
from twinfer.runtime.conversion.source_file import SourceFile
from twinfer.runtime.conversion.triage import triage_source
from twinfer.runtime.conversion.worker import FrameworkWorker
from twinfer.runtime.diff.prompt import apply_prompt
from twinfer.runtime.diff.request import REFERENCE
from twinfer.runtime.errors import InputError
from twinfer.runtime.frameworks import TORCH, find_framework
from twinfer.runtime.workers import DisposableWorkers, LocalTransport, ModelFiles

PathLike = str | os.PathLike[str]


def diff(
    xml: PathLike | Any,
    inputs: Any = None,
    *,
    devices: Sequence[str] = ("CPU", "GPU"),
    baseline: str | None = None,
    expected: Mapping[str, Any] | None = None,
    rtol: float | None = None,
    atol: float | None = None,
    seed: int = 0,
    shapes: Mapping[str, Sequence[int]] | None = None,
    weights: PathLike | None = None,
    isolate: bool = False,
    options: Mapping[str, Mapping[str, Any]] | None = None,
    steps: int | Sequence[Mapping[str, Any]] | None = None,
    repeat: int = 1,
    sweep: bool = False,
    prompt: str | None = None,
    max_tokens: int | None = None,
) -> diffing.DiffReport:
    """Compare devices with a baseline. `isolate` runs them in worker processes, so that a crash is only a result.

    In place of the XML there may be a .pt2 or an .onnx file, an ExportedProgram, or a module, whose `inputs` are its
    example inputs. The baseline is then the framework, and otherwise REF.
    """
    with _open(xml, inputs, weights, isolate) as work:
        request = work.make_request(
            [devices] if isinstance(devices, str) else devices,
            baseline=baseline,
            expected=expected,
            rtol=rtol,
            atol=atol,
            seed=seed,
            shapes=shapes,
            options=options,
            steps=steps,
            repeat=repeat,
            sweep=sweep,
            prompt=prompt,
            max_tokens=max_tokens,
        )
        if isinstance(work.model, SourceFile):
            return diff_source(work.model, request, work.workers)
        return diffing.diff(work.model, request, work.workers, signature=work.signature)


def triage(
    model: PathLike | Any,
    inputs: Any = None,
    *,
    device: str,
    output: PathLike | None = None,
    budget: float = triaging.DEFAULT_BUDGET,
    synthetic: bool = False,
    weights: PathLike | None = None,
    isolate: bool = True,
    **settings: Any,
) -> triaging.TriageResult:
    """Find where a device, or the converter before it, goes wrong. Reproducers are written to the new folder `output`.

    The model, the inputs and the further settings are as for `diff`.
    """
    folder = Path(output) if output else None
    if folder and folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError(f"{folder} is already there, and is not an empty folder")
    with _open(model, inputs, weights, isolate) as work:
        request = work.make_request([device], **settings)
        if isinstance(work.model, SourceFile):
            return triage_source(work.model, request, work.workers, folder, budget=budget, synthetic=synthetic).result
        return triaging.triage(work.model.read(), request, work.workers, folder, budget=budget, synthetic=synthetic)


class _Work(NamedTuple):
    model: ModelFiles | SourceFile
    signature: Signature
    inputs: Mapping[str, Any]
    workers: DisposableWorkers

    def make_request(
        self,
        devices: Sequence[str],
        *,
        baseline: str | None = None,
        expected: Mapping[str, Any] | None = None,
        rtol: float | None = None,
        atol: float | None = None,
        seed: int = 0,
        shapes: Mapping[str, Sequence[int]] | None = None,
        options: Mapping[str, Mapping[str, Any]] | None = None,
        steps: int | Sequence[Mapping[str, Any]] | None = None,
        repeat: int = 1,
        sweep: bool = False,
        prompt: str | None = None,
        max_tokens: int | None = None,
    ) -> diffing.DiffRequest:
        model, signature = self.model, self.signature
        path, usual = (model.path, model.framework.device) if isinstance(model, SourceFile) else (model.xml, REFERENCE)
        request = diffing.DiffRequest(
            inputs=signature.convert_inputs(self.inputs.items()),
            devices=devices,
            baseline=baseline or usual,
            expected=signature.convert_outputs((expected or {}).items()),
            tolerance=diffing.Tolerance.of(rtol, atol),
            seed=seed,
            shapes=shapes or {},
            options=options or {},
            steps=[signature.convert_inputs(step.items()) for step in steps] if isinstance(steps, Sequence) else steps,
            repeat=repeat,
            sweep=sweep,
        )
        return apply_prompt(request, prompt, max_tokens, Path(path), signature)


@contextlib.contextmanager
def _open(model: Any, inputs: Any, weights: PathLike | None, isolate: bool) -> Iterator[_Work]:
    is_file = isinstance(model, str | os.PathLike)
    if is_file and inputs is not None and not isinstance(inputs, Mapping):
        raise InputError("the inputs of a file are a mapping from their names to arrays")
    with DisposableWorkers(None if isolate else LocalTransport) as workers:
        if is_file and not find_framework(model):
            graph = (files := ModelFiles(model, weights)).read()
            for warning in graph.warnings:
                warnings.warn(warning, stacklevel=4)
            yield _Work(files, Signature.of(graph), inputs or {}, workers)
            return
        if weights:
            raise InputError("`weights` is for an IR")
        with FrameworkWorker(isolate=isolate) as worker:
            source, inputs = (SourceFile(model, worker), inputs) if is_file else _export(model, inputs, worker)
            yield _Work(source, source.signature, inputs or {}, workers)


def _export(model: Any, inputs: Any, worker: FrameworkWorker) -> tuple[SourceFile, Mapping[str, Any] | None]:
    """Save a module or a program, and return it with its inputs by name."""
    TORCH.require()
    import torch  # pyright: ignore[reportMissingImports]

    from twinfer.runtime.pytorch.programs import export_module

    is_program = isinstance(model, torch.export.ExportedProgram)
    if is_program and inputs is not None and not isinstance(inputs, Mapping):
        raise InputError("the inputs of an ExportedProgram are a mapping from their names to arrays")
    program = model if is_program else export_module(model, () if inputs is None else inputs)
    torch.export.save(program, path := worker.make_folder() / "program.pt2")
    source = SourceFile(path, worker, is_in_memory=True)
    examples = zip((spec.name for spec in source.signature.inputs), source.outline.examples, strict=False)
    return source, inputs if is_program else dict(examples)
