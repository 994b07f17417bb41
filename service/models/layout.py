"""Where models are and how each is to be served: the store, config.json, and what `load` and `unload` have said."""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from twinfer.runtime.errors import TwinferError
from twinfer.service.errors import ConflictError, message_of
from twinfer.service.models.model import Model
from twinfer.service.models.options import Config, Options, read_config
from twinfer.service.models.store import CONFIG, Store, VersionFiles, is_name, versions_in

logger = logging.getLogger(__name__)


class Version(NamedTuple):
    place: Path
    stamp: str
    """Of its files; or, if they make no model, why not."""


@dataclass(frozen=True)
class Found:
    """A model as it lies on disk now."""

    versions: dict[int, Version]
    options: Options
    unloaded: bool

    def agrees_with(self, other: "Found", number: int) -> bool:
        """Whether a version that was read then is still good."""
        mine, theirs = (found.options.model_copy(update={"version_policy": None}) for found in (self, other))
        return self.versions[number] == other.versions.get(number) and dict(mine) == dict(theirs)

    def holds(self, model: Model, number: int) -> bool:
        return self.versions[number] == (Path(model.source.place), model.source.stamp)


class Layout:
    def __init__(self, store: Store, config_file: Path | None) -> None:
        self.store = store
        self.unloaded: set[str] = set()
        self._config_file = (config_file or store.root / CONFIG).absolute()
        self._config = Config()
        self._config_fault = ""
        self._overrides: dict[str, Options] = {}

    def load(self, name: str, options: Options | None) -> None:
        self.unloaded.discard(name)
        self._overrides.pop(name, None)
        if options is not None:
            self._overrides[name] = options

    def options(self, name: str, override: Options | None = None) -> Options:
        configured = self._config.models.get(name) or Options()
        override = override or self._overrides.get(name)
        return configured.overridden_by(override) if override else configured

    def require_writable(self, name: str) -> None:
        if self._folder(name) not in (None, self.store.folder(name)):
            raise ConflictError(f"model {name!r} is defined in config.json, outside the model folder; change it there")

    def find(self, name: str) -> Found | None:
        if (folder := self._folder(name)) is None:
            return None
        places = {1: folder} if name in self._config.models and folder.is_file() else versions_in(folder)
        versions = {number: Version(place, _stamp(place)) for number, place in places.items()}
        return Found(versions, self.options(name), name in self.unloaded) if versions else None

    def survey(self) -> dict[str, Found]:
        self._reread_config()
        return {name: found for name in {*self.store.names(), *self._config.models} if (found := self.find(name))}

    def _folder(self, name: str) -> Path | None:
        """Only config.json, which the operator writes, can lead outside the store."""
        own = self.store.folder(name) if is_name(name) else None
        if name not in self._config.models:
            return own
        configured = Path(self._config.models[name].base_path).resolve()
        # A config.json that was written for a container names folders as they were mounted there.
        moved = self.store.root / configured.name
        folder = configured if configured.exists() or not moved.exists() else moved
        return own if own and folder == own.resolve() else folder

    def _reread_config(self) -> None:
        """A config.json that cannot be read, perhaps as it is half saved, leaves the last one in force."""
        try:
            config = read_config(self._config_file) if self._config_file.exists() else Config()
        except (TwinferError, OSError) as error:
            if (fault := message_of(error)) != self._config_fault:
                logger.error("config.json is ignored: %s", fault)
            self._config_fault = fault
            return
        changed, self._config, self._config_fault = config != self._config, config, ""
        if changed:
            empty = [name for name in config.models if not self.find(name)]
            for warning in (*config.warnings, *(f"model {name!r} has no version in its base_path" for name in empty)):
                logger.warning(warning)


def _stamp(place: Path) -> str:
    try:
        return VersionFiles.at(place).stamp
    except (TwinferError, OSError) as error:
        return str(error)
