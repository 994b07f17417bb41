"""A model in the words of the protocol's metadata, and of Triton's and OpenVINO Model Server's own replies."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from twinfer.runtime.analysis.signature import TensorSpec, shape_text
from twinfer.service.datatypes import datatype_of
from twinfer.service.models.model import Model
from twinfer.service.models.repository import ON_PURPOSE, Entry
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
        ops=dict(model.ops),
        rt_info=dict(model.rt_info),
        warnings=model.warnings,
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


def index(entries: Mapping[str, Entry]) -> list[IndexEntry]:
    return [
        IndexEntry(
            name=name,
            version=str(number),
            state="READY" if number in entry.served else "UNAVAILABLE",
            reason=entry.faults.get(number, ""),
        )
        for name, entry in sorted(entries.items())
        for number in entry.found.versions
    ]


def ovms_status(entries: Mapping[str, Entry]) -> dict[str, Any]:
    status: dict[str, Any] = {name: {"model_version_status": []} for name in sorted(entries)}
    for version in index(entries):
        broken = version.reason not in ("", *ON_PURPOSE)
        state = "LOADING" if broken else "END" if version.reason else "AVAILABLE"
        cause = {"error_code": "UNKNOWN" if broken else "OK", "error_message": version.reason if broken else "OK"}
        status[version.name]["model_version_status"].append(
            {"version": version.version, "state": state, "status": cause}
        )
    return status


def _batch_statistics(size: int, tally: Tally) -> dict[str, Any]:
    """Decoding and encoding are done call by call, so a batch has no time of its own for them."""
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
