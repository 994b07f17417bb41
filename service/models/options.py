"""How a model is to be served, in the keys of OpenVINO Model Server's config.json and Triton's model config.

An option that would change a model's results is honoured or refused. Any other that is not honoured is a warning.
"""

import difflib
import json
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    AliasChoices,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    FiniteFloat,
    NonNegativeInt,
    PositiveInt,
    TypeAdapter,
    ValidationError,
    field_validator,
    model_validator,
)

from twinfer.runtime.adaptation.adapt import check_notation
from twinfer.runtime.adaptation.options import GraphOptions
from twinfer.runtime.devices.catalog import DeviceId
from twinfer.runtime.errors import InputError, ModelError
from twinfer.service import documents

GRAPH_KEYS = {"shape", "batch_size", "layout", "max_batch_size", "mean", "scale", "color_format", "precision"}
"""The options that change a model's graph."""
_GUARDED_KEYS = sorted({*GRAPH_KEYS, "base_path", "model_version_policy", "plugin_config", "pooling", "target_device"})
"""The options whose loss to a slip of the pen would give other results."""
OTHER_SERVERS_KEYS = {
    *("version", "stateful", "idle_sequence_cleanup", "max_sequence_number", "allow_cache"),
    *("platform", "backend", "input", "output", "instance_group", "parameters", "sequence_batching", "optimization"),
}
"""The keys of OpenVINO Model Server and of Triton that are known, and can go unheeded."""
_REFUSED_KEYS = ("low_latency_transformation", "custom_loader_options")
_PRECISION_KEYS = ("INFERENCE_PRECISION_HINT", "ENFORCE_BF16")
_EXACT_VALUES = {
    "DYNAMIC_QUANTIZATION_GROUP_SIZE": ("0",),
    "ACTIVATIONS_SCALE_FACTOR": ("0", "0.0", "-1", "-1.0"),
    "CPU_DENORMALS_OPTIMIZATION": ("no", "false"),
    **dict.fromkeys(["KV_CACHE_PRECISION", "KEY_CACHE_PRECISION", "VALUE_CACHE_PRECISION"], ("f32", "fp32", "dynamic")),
}
"""The plugin properties that change results, each with the values at which it does not."""


def _parse_object(value: Any) -> Any:
    """Read a JSON object that is given inside a string, as OpenVINO Model Server's flags have it."""
    return json.loads(value) if isinstance(value, str) and value.lstrip().startswith("{") else value


def _parse_numbers(value: Any) -> Any:
    """Read a number, a list, or either in a string such as "(123.7, 116.3, 103.5)", as a list."""
    if isinstance(value, str):
        return [part.strip() for part in value.strip().strip("()[]").split(",")] if value.strip() else None
    return [value] if isinstance(value, int | float) else value


def _parse_shapes(value: Any) -> Any:
    """Read a map of shapes, in which each may also be a list of sizes."""
    if not isinstance(value := _parse_object(value), dict):
        return value
    return {name: json.dumps(shape) if isinstance(shape, list) else shape for name, shape in value.items()}


def _parse_streams(value: Any) -> Any:
    return "AUTO" if str(value).upper().endswith("AUTO") or str(value) == "-1" else value


def _parse_precision(value: Any) -> Any:
    spelt = value.lower().replace("fp", "f") if isinstance(value, str) else value
    return "f32" if spelt in ("dynamic", "undefined") else spelt


_Numbers = Annotated[Annotated[list[FiniteFloat], Field(min_length=1)] | None, BeforeValidator(_parse_numbers)]
_Requests = Annotated[int, Field(ge=0, le=100_000)]
_Streams = Annotated[Annotated[int, Field(ge=1, le=1024)] | Literal["AUTO"] | None, BeforeValidator(_parse_streams)]
_ANY_CASE = BeforeValidator(lambda value: value.upper() if isinstance(value, str) else value)
_Hint = Annotated[Literal["LATENCY", "THROUGHPUT", "CUMULATIVE_THROUGHPUT"] | None, _ANY_CASE]
_STREAM_KEYS = ("NUM_STREAMS", "CPU_THROUGHPUT_STREAMS", "GPU_THROUGHPUT_STREAMS")


class Section(BaseModel):
    """A JSON object of options. Unknown keys are kept, so that a warning can name them."""

    model_config = ConfigDict(extra="allow", frozen=True)
    tuning_keys: ClassVar[Mapping[str, TypeAdapter[Any]]] = {}
    """The keys that affect only speed, with their types. A bad value in one is a warning and not a refusal."""

    @model_validator(mode="before")
    @classmethod
    def _set_bad_tuning_aside(cls, given: Any) -> Any:
        for key, adapter in cls.tuning_keys.items():
            if isinstance(given, dict) and key in given:
                try:
                    adapter.validate_python(given[key])
                except ValidationError:
                    given = {(f"{key}={value}" if name == key else name): value for name, value in given.items()}
        return given

    def unknown_keys(self) -> Iterator[str]:
        yield from self.model_extra or ()
        for key in type(self).model_fields:
            if isinstance(section := getattr(self, key), Section):
                yield from (f"{key}.{inner}" for inner in section.unknown_keys())


class Latest(Section):
    num_versions: PositiveInt = 1


class Specific(Section):
    versions: list[PositiveInt]


class VersionPolicy(Section):
    latest: Latest | None = None
    specific: Specific | None = None
    all: dict[str, Any] | None = None


class DynamicBatching(Section):
    max_queue_delay_microseconds: Annotated[int, Field(ge=0, le=60_000_000)] = 0


class PluginConfig(Section):
    """The properties that OpenVINO Model Server would hand to an OpenVINO plugin."""

    tuning_keys = {**dict.fromkeys(_STREAM_KEYS, TypeAdapter(_Streams)), "PERFORMANCE_HINT": TypeAdapter(_Hint)}

    num_streams: _Streams = Field(default=None, validation_alias=AliasChoices(*_STREAM_KEYS))
    performance_hint: _Hint = Field(default=None, validation_alias="PERFORMANCE_HINT")
    precision_hint: Annotated[Literal["f32", "f16", "bf16"] | None, BeforeValidator(_parse_precision)] = Field(
        default=None, validation_alias="INFERENCE_PRECISION_HINT"
    )
    enforce_bf16: bool | None = Field(default=None, validation_alias="ENFORCE_BF16")

    @property
    def precision(self) -> str | None:
        """Return the precision that the model is to be computed in, if one is asked for."""
        return self.precision_hint or ("bf16" if self.enforce_bf16 else None)

    @model_validator(mode="after")
    def _refuse_other_results(self) -> Self:
        for key, value in (self.model_extra or {}).items():
            nested = [name for name in (*_PRECISION_KEYS, *_EXACT_VALUES) if name in str(value)]
            if nested or (key in _EXACT_VALUES and str(value).lower() not in _EXACT_VALUES[key]):
                raise ValueError(f"{key} is {value!r}, which would change the results and is not supported")
        return self


class Options(Section):
    tuning_keys = {"nireq": TypeAdapter(_Requests)}

    name: str = ""
    base_path: str = ""
    target_device: str | None = None
    shape: Annotated[str | dict[str, str] | None, BeforeValidator(_parse_shapes)] = None
    batch_size: int | str | None = None
    layout: Annotated[str | dict[str, str] | None, BeforeValidator(_parse_object)] = None
    color_format: str | None = None
    precision: str | None = None
    mean: _Numbers = None
    scale: _Numbers = None
    version_policy: Annotated[VersionPolicy | None, BeforeValidator(_parse_object)] = Field(
        default=None, validation_alias=AliasChoices("model_version_policy", "version_policy")
    )
    max_batch_size: Annotated[NonNegativeInt, Field(le=1 << 20)] = 0
    dynamic_batching: DynamicBatching | None = None
    pooling: Annotated[Literal["MEAN", "CLS", "LAST"] | None, _ANY_CASE] = None
    warm_up: bool = False
    nireq: _Requests = 0
    """The number of calls that may be in flight at once, where 0 leaves it to the server."""
    plugin_config: Annotated[PluginConfig, BeforeValidator(lambda value: _parse_object(value) or {})] = PluginConfig()

    @staticmethod
    def validate_new(document: dict[str, Any], what: str) -> "Options":
        """Read options that someone has just written, and refuse whatever looks like a slip of the pen."""
        options = documents.check(document, Options, what)
        for key in options.model_extra or ():
            meant = difflib.get_close_matches(key.lower(), _GUARDED_KEYS, 1, 0.75)
            if meant and key not in OTHER_SERVERS_KEYS:
                raise InputError(f"{what} has the unknown option {key!r}; is it meant to be {meant[0]!r}?")
        for key in options.plugin_config.model_extra or ():
            if meant := difflib.get_close_matches(key.upper(), _PRECISION_KEYS, 1, 0.8):
                raise InputError(f"{what} has the unknown plugin property {key!r}; is it meant to be {meant[0]!r}?")
        for key in options.version_policy.unknown_keys() if options.version_policy else ():
            raise InputError(f"{what} has the unknown key {key!r} in its version policy")
        try:
            check_notation(GraphOptions(**options.model_dump(include=GRAPH_KEYS)))
        except ModelError as error:
            raise InputError(f"in {what}, {error}") from None
        return options

    @field_validator("scale")
    @classmethod
    def _refuse_zero(cls, divisors: list[float] | None) -> list[float] | None:
        if 0 in (divisors or ()):
            raise ValueError("the input is divided by it, so it cannot be 0")
        return divisors

    @model_validator(mode="after")
    def _refuse_other_results(self) -> Self:
        for key in _REFUSED_KEYS:
            if (self.model_extra or {}).get(key):
                raise ValueError(f"option {key!r} would change the results, and is not supported")
        return self

    def default_device(self, servers_default: str) -> str:
        """Return the device for calls that name none, with the precision that `plugin_config` asks for."""
        device, precision = self._target() or servers_default, self.plugin_config.precision
        return f"{replace(DeviceId.parse(device), precision=None)}@{precision}" if precision else device

    def _target(self) -> str | None:
        """Return `target_device` if it names one of ours. OpenVINO also has AUTO, NPU, HETERO and others."""
        try:
            return str(DeviceId.parse(self.target_device)) if self.target_device else None
        except InputError:
            return None

    def warnings(self) -> list[str]:
        """Name the options that are not honoured."""
        found = [f"option {key!r} is not honoured" for key in self.unknown_keys()]
        if self.target_device and not self._target():
            found.append(f"option 'target_device' is not honoured: there is no device {self.target_device!r}")
        if self.shape and self.batch_size is not None:
            found.append("option 'batch_size' is not honoured, as 'shape' overrides it")
        if self.dynamic_batching and not self.max_batch_size:
            found.append("option 'dynamic_batching' is not honoured without 'max_batch_size'")
        return found

    def overridden_by(self, other: "Options") -> "Options":
        """Return these options with every key that `other` states replaced."""
        return self.model_copy(update={key: value for key, value in other if key in other.model_fields_set})
