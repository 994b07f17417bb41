"""A model in the words of the protocol's metadata, and of Triton's and OpenVINO Model Server's own replies."""

import re
from dataclasses import asdict
from typing import Any

from twinfer.runtime.analysis.signature import TensorSpec, shape_text
from twinfer.service.datatypes import datatype_of
from twinfer.service.models.folders import VERSION_PATTERN
from twinfer.service.models.model import Model
from twinfer.service.models.repository import ON_PURPOSE, Repository
from twinfer.service.schemas.models import IndexEntry, ModelMetadata, TensorMetadata
from twinfer.service.statistics import Tally


def metadata(model: Model, versions: list[str]) -> ModelMetadata:
    return ModelMetadata(
        name=model.name,
        version=str(model.version),
        versions=versions,
        inputs=list(map(_tensor_metadata, model.signature.inputs)),
        outputs=list(map(_tensor_metadata, model.signature.outputs)),
        stateful=model.signature.stateful,
        converted_from="onnx" if model.original else None,
        ops=dict(model.ops),
        rt_info=dict(model.rt_info),
        warnings=list(map(_printable, model.warnings)),
    )


def triton_config(model: Model) -> dict[str, Any]:
    def tensor(spec: TensorSpec) -> dict[str, Any]:
        data_type = "TYPE_" + datatype_of(spec.dtype).name.replace("BYTES", "STRING")
        dims = _dims(spec)[bool(model.options.max_batch_size and spec.shape) :]  # Triton leaves the batch out
        return {"name": spec.name, "data_type": data_type, "dims": dims, "format": "FORMAT_NONE"}

    return {
        "name": model.name,
        "platform": "OpenVINO",
        "backend": "twinfer",
        "max_batch_size": model.options.max_batch_size,
        "input": list(map(tensor, model.signature.inputs)),
        "output": list(map(tensor, model.signature.outputs)),
        **model.options.model_dump(include={"dynamic_batching", "version_policy"}, exclude_none=True),
        **({"sequence_batching": {}} if model.signature.stateful else {}),
    }


def triton_statistics(model: Model) -> dict[str, Any]:
    executions = sorted(model.statistics.executions.items())
    return {
        "name": model.name,
        "version": str(model.version),
        "last_inference": model.statistics.last_inference,
        "inference_count": sum(size * tally.count for size, tally in executions),
        "execution_count": sum(tally.count for _, tally in executions),
        "inference_stats": asdict(model.statistics.stages),
        "batch_stats": [_batch_statistics(size, tally) for size, tally in executions],
    }


def index(repository: Repository) -> list[IndexEntry]:
    """List every version on disk, and then whatever is skipped, each with the reason if something is amiss."""
    entries = repository.entries
    remarks = {notice.name: notice.reason for notice in repository.notices if not notice.part}
    versions = [
        IndexEntry(
            name=name,
            version=str(number),
            state="READY" if number in entry.served else "UNAVAILABLE",
            reason=entry.faults.get(number) or remarks.get(name, ""),
        )
        for name, entry in sorted(entries.items())
        for number in entry.found.versions
    ]
    skipped = [
        IndexEntry(name=_printable(name), version=_printable(part), state="UNAVAILABLE", reason=_printable(reason))
        for name, part, reason in sorted(repository.notices)
        if part or name not in entries
    ]
    return versions + skipped


def ovms_status(repository: Repository) -> dict[str, Any]:
    """Describe every model as OpenVINO Model Server does. One that has no version is given the version 0."""
    status: dict[str, Any] = {}
    for item in index(repository):
        if item.version and not re.fullmatch(VERSION_PATTERN, item.version):
            continue
        if item.reason in ("", *ON_PURPOSE):
            state, code, message = "END" if item.reason else "AVAILABLE", "OK", "OK"
        elif item.state == "READY":
            state, code, message = "AVAILABLE", "FAILED_PRECONDITION", item.reason
        else:
            state, code, message = "LOADING", "UNKNOWN", item.reason
        status.setdefault(item.name, {"model_version_status": []})["model_version_status"].append(
            {"version": item.version or "0", "state": state, "status": {"error_code": code, "error_message": message}}
        )
    return status


def _printable(text: str) -> str:
    """Return a text that JSON can hold, as a file's name need not be UTF-8."""
    return text.encode(errors="backslashreplace").decode()


def _batch_statistics(size: int, tally: Tally) -> dict[str, Any]:
    """Describe the batches of one size. Decoding and encoding are done call by call, so they are given no time."""
    untimed = asdict(Tally(tally.count))
    return {"batch_size": size, "compute_input": untimed, "compute_infer": asdict(tally), "compute_output": untimed}


def _dims(spec: TensorSpec) -> list[int]:
    return [-2] if spec.shape is None else [dim if isinstance(dim, int) else -1 for dim in spec.shape]


def _tensor_metadata(spec: TensorSpec) -> TensorMetadata:
    return TensorMetadata(
        name=spec.name,
        datatype=datatype_of(spec.dtype).name,
        shape=_dims(spec),
        declared_shape=shape_text(spec.shape),
        aliases=list(spec.aliases),
    )
