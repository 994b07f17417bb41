"""How a model is to be served, in the keys of OpenVINO Model Server's config.json and Triton's model config."""

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

from pydantic import AliasChoices, BaseModel, ConfigDict, Field, NonNegativeInt, PositiveInt

from twinfer.runtime.devices.catalog import DeviceId
from twinfer.runtime.errors import InputError
from twinfer.service.wire import documents


class _Section(BaseModel):
    """Unknown keys are kept, so that a warning can name them."""

    model_config = ConfigDict(extra="allow", frozen=True)

    def unknown_keys(self) -> Iterator[str]:
        yield from self.model_extra or ()
        for key in type(self).model_fields:
            if isinstance(section := getattr(self, key), _Section):
                yield from (f"{key}.{inner}" for inner in section.unknown_keys())


class Latest(_Section):
    num_versions: PositiveInt = 1


class Specific(_Section):
    versions: list[PositiveInt]


class VersionPolicy(_Section):
    latest: Latest | None = None
    specific: Specific | None = None
    all: dict[str, Any] | None = None


class DynamicBatching(_Section):
    max_queue_delay_microseconds: Annotated[int, Field(ge=0, le=60_000_000)] = 0


class Options(_Section):
    name: str = ""
    base_path: str = ""
    target_device: str | None = None
    shape: str | dict[str, str] | None = None
    batch_size: int | str | None = None
    layout: str | dict[str, str] | None = None
    version_policy: VersionPolicy | None = Field(
        default=None, validation_alias=AliasChoices("model_version_policy", "version_policy")
    )
    max_batch_size: Annotated[NonNegativeInt, Field(le=1 << 20)] = 0
    dynamic_batching: DynamicBatching | None = None
    warm_up: bool = False

    def device(self) -> str | None:
        """None unless `target_device` names one of ours: OpenVINO also has AUTO, NPU, HETERO and others."""
        try:
            return str(DeviceId.parse(self.target_device)) if self.target_device else None
        except InputError:
            return None

    def warnings(self) -> list[str]:
        found = [f"option {key!r} is not honoured" for key in self.unknown_keys()]
        if self.target_device and not self.device():
            found.append(f"option 'target_device' is not honoured: there is no device {self.target_device!r}")
        if self.shape and self.batch_size is not None:
            found.append("option 'batch_size' is not honoured, as 'shape' overrides it")
        if self.dynamic_batching and not self.max_batch_size:
            found.append("option 'dynamic_batching' is not honoured without 'max_batch_size'")
        return found

    def overridden_by(self, other: "Options") -> "Options":
        return self.model_copy(update={key: value for key, value in other if key in other.model_fields_set})


class _Entry(_Section):
    config: dict[str, Any]


class _ConfigFile(_Section):
    model_config_list: list[_Entry] = Field([])


class Config(BaseModel):
    """What a config.json says. A bad entry is a warning, so that it affects only its own model."""

    models: dict[str, Options] = {}
    warnings: list[str] = []


def read_config(path: Path) -> Config:
    file = documents.parse(path.read_bytes(), _ConfigFile, path.name)
    config = Config(warnings=[f"{path.name}: {key!r} is not honoured" for key in file.unknown_keys()])
    for position, entry in enumerate(file.model_config_list):
        try:
            options = documents.validate(entry.config, Options, f"entry {position} of {path.name}")
        except InputError as error:
            config.warnings.append(str(error))
            continue
        if not options.name or "/" in options.name or options.name in config.models:
            config.warnings.append(f"{path.name}: entry {position} is skipped: it needs a name of its own, with no /")
        elif "://" in options.base_path:
            config.warnings.append(f"{path.name}: model {options.name!r} is skipped: 'base_path' must be local")
        else:
            settled = {
                "base_path": str(path.parent / (options.base_path or options.name)),
                "version_policy": options.version_policy or VersionPolicy(latest=Latest()),
            }
            config.models[options.name] = options.model_copy(update=settled)
    return config


class NameMapping(BaseModel):
    """A version's mapping_config.json: new names for the model's own."""

    inputs: dict[str, str] = {}
    outputs: dict[str, str] = {}
