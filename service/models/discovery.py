"""Where models are and how each is to be served: the store, config.json, and what `load` and `unload` have said."""

import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from twinfer.runtime.adaptation.source import is_machine_fault
from twinfer.runtime.errors import TwinferError
from twinfer.service.errors import ConflictError, message_of
from twinfer.service.models import folders
from twinfer.service.models.config_file import Config, ConfigFile
from twinfer.service.models.model import Model
from twinfer.service.models.options import Options
from twinfer.service.models.store import NAME_RULE, ModelStore, is_name

_LIKE_A_VERSION = re.compile(r"(v|version)?[-_ ]?[0-9][0-9._-]*|current|latest", re.IGNORECASE)
"""The names of folders that were surely meant as versions, and so are not taken for the `net` of `org/net`."""
_NO_VERSION = "it holds no version: neither a folder named by a number from 1, nor an .xml file"


class Version(NamedTuple):
    place: Path
    stamp: str
    """The stamp of its files or, if they make no model, the reason."""
    unreadable: bool = False
    """A fault of the machine hides its files for now."""


@dataclass(frozen=True)
class FoundModel:
    """A model as it lies on disk now."""

    versions: dict[int, Version]
    options: Options
    unloaded: bool
    held_back: str = ""
    """The mistake in config.json for which it is not served, if there is one."""

    def agrees_with(self, other: "FoundModel", number: int) -> bool:
        """Tell whether a version that was read when `other` was found is still good."""
        mine, theirs = (found.options.model_copy(update={"version_policy": None}) for found in (self, other))
        return self.versions[number] == other.versions.get(number) and dict(mine) == dict(theirs)

    def holds(self, model: Model, number: int) -> bool:
        """Tell whether a model was read from this version's files as they are now."""
        return self.versions[number] == Version(model.place, model.stamp)


class Notice(NamedTuple):
    """Something that an operator should know of, and that is not the fault of one version."""

    name: str
    """The model, or the entry of the store, that it is about."""
    part: str
    """The entry of the model's folder that is skipped, which is empty if it is about the whole model."""
    reason: str


@dataclass
class Survey:
    found: dict[str, FoundModel] = field(default_factory=dict)
    unreadable: set[str] = field(default_factory=set)
    """The names whose folders a fault of the machine hides for now."""
    notices: list[Notice] = field(default_factory=list)


class Discovery:
    def __init__(self, store: ModelStore, config_file: Path | None) -> None:
        self.store = store
        self.unloaded: set[str] = set()
        self._overrides: dict[str, Options] = {}
        given = config_file.absolute() if config_file else None
        self._config_file = ConfigFile(lambda: given or store.root / folders.CONFIG, required=bool(given))

    def load(self, name: str, options: Options | None) -> None:
        """Forget what an earlier `load` or `unload` said of a model, and give it these options."""
        self.unloaded.discard(name)
        self._overrides.pop(name, None)
        if options is not None:
            self._overrides[name] = options

    def options(self, name: str, override: Options | None = None) -> Options:
        """Return the options of config.json, overridden by those given here or else by those of the last `load`."""
        return self._options(name, self._config_file.read(), override)

    def require_writable(self, name: str, adding: bool) -> None:
        """Raise a ConflictError unless the model may be deleted, or with `adding` be given a version, over the API."""
        folder = self._folder(name, self._config_file.read())
        if folder is None:
            return
        if "/" in name:
            raise ConflictError(f"model {name!r} has a slash in its name, so it can be changed only on disk")
        if folder != self.store.folder(name):
            raise ConflictError(f"model {name!r} is defined in config.json, outside the model folder; change it there")
        if adding and not folders.versions_in(folder):
            if folders.find_versions(folder):
                raise ConflictError(f"model {name!r} has no version folders; first move its files into one named 1")
            if nested := _nested_models(folder):
                raise ConflictError(f"the folder {name!r} holds other models, such as '{name}/{nested[0]}'")

    def find(self, name: str) -> FoundModel | None:
        """Return the model of this name as it lies now, or None. Raise OSError if the machine cannot tell."""
        return self._find(name, self._config_file.read())

    def survey(self) -> Survey:
        """Find every model, and everything that is skipped."""
        config, survey = self._config_file.read(), Survey()
        listed = [*config.models, *config.entry_faults]
        pending = list(dict.fromkeys([*listed, *(path.name for path in folders.list_folder(self.store.root))]))
        for name in pending:
            try:
                nested = self._survey_one(name, config, survey)
                pending += [inner for inner in nested if inner not in listed]
            except OSError as error:
                survey.unreadable.add(name)
                survey.notices.append(Notice(name, "", f"its folder cannot be read now: {error.strerror}"))
        if not config.file_fault:
            self._config_file.known_models = frozenset(survey.found) | survey.unreadable
        elif not any(config.fault_of(name) for name in survey.found):
            survey.notices.append(Notice(folders.CONFIG, "", config.file_fault))
        return survey

    def _survey_one(self, name: str, config: Config, survey: Survey) -> list[str]:
        """Add one name to the survey, and return the names of the models inside its folder, if it is no model."""
        folder, fault = self._folder(name, config), config.fault_of(name)
        nested: list[str] = []
        if found := self._find(name, config):
            survey.found[name] = found
            skipped = _beside_versions(folder) if folder else []
            reason = f"{fault}; the last good entry stays in force" if fault and not found.held_back else ""
        elif name in config.models or name in config.entry_faults:
            skipped = folders.list_folder(folder) if folder else []
            is_there = folder and folders.exists(folder)
            reason = fault or (_NO_VERSION if is_there else "its 'base_path' in config.json does not exist")
        elif not folders.is_folder(path := self.store.root / name):
            skipped, reason = [], folders.explain_skip(path) or ""
        elif not is_name(name):
            skipped, reason = [], f"it cannot name a model: {NAME_RULE}"
        else:
            nested = _nested_models(path)
            skipped = [inner for inner in folders.list_folder(path) if inner.name not in nested]
            reason = "" if nested else _NO_VERSION
        notices = [Notice(name, path.name, why) for path in skipped if (why := folders.explain_skip(path))]
        survey.notices += [Notice(name, "", reason), *notices] if reason else notices
        return [f"{name}/{inner}" for inner in nested]

    def _find(self, name: str, config: Config) -> FoundModel | None:
        if (folder := self._folder(name, config)) is None:
            return None
        is_xml = name in config.models and folders.is_file(folder)
        places = {1: folder} if is_xml else folders.find_versions(folder)
        if not places:
            return None
        versions = {number: _examine(place) for number, place in places.items()}
        held_back = "" if name in config.models else config.fault_of(name)
        return FoundModel(versions, self._options(name, config), name in self.unloaded, held_back)

    def _options(self, name: str, config: Config, override: Options | None = None) -> Options:
        configured = config.models.get(name) or Options()
        override = override or self._overrides.get(name)
        return configured.overridden_by(override) if override else configured

    def _folder(self, name: str, config: Config) -> Path | None:
        """Return where a model lies. Only config.json, which the operator writes, can lead outside the store."""
        root = self.store.root
        outer, slash, inner = name.partition("/")
        if name not in config.models:
            is_valid = is_name(outer) and (not slash or _is_inner_name(inner))
            return root / name if is_valid and not (slash and folders.find_versions(root / outer)) else None
        configured = Path(config.models[name].base_path)
        if not folders.exists(configured):
            # A config.json that was written for a container names folders as they were mounted there.
            moved = (root.joinpath(*configured.parts[-depth:]) for depth in (1, 2) if depth < len(configured.parts))
            configured = next(filter(folders.exists, moved), configured)
        return root / name if is_name(name) and _is_same(configured, root / name) else configured


def _beside_versions(folder: Path) -> list[Path]:
    """Return the entries of a model's folder that are no part of any version."""
    if numbered := folders.versions_in(folder).values():
        return [path for path in folders.list_folder(folder) if path not in numbered]
    return [path for path in folders.list_folder(folder) if _LIKE_A_VERSION.fullmatch(path.name)]


def _is_same(one: Path, other: Path) -> bool:
    return os.path.realpath(one) == os.path.realpath(other)


def _is_inner_name(name: str) -> bool:
    return is_name(name) and not _LIKE_A_VERSION.fullmatch(name)


def _nested_models(folder: Path) -> list[str]:
    """Return the names of the models in a folder that groups them, as an organisation's does."""
    return [path.name for path in folders.list_folder(folder) if _is_inner_name(path.name) and _may_be_model(path)]


def _may_be_model(folder: Path) -> bool:
    try:
        return bool(folders.find_versions(folder))
    except OSError:
        return True  # so that the fault is reported under its own name


def _examine(place: Path) -> Version:
    """Stamp a version. Links to folders are followed now, so that a model keeps its files when one is switched."""
    place = Path(os.path.realpath(place.parent), place.name)
    try:
        place = Path(os.path.realpath(place)) if folders.is_folder(place) else place
        return Version(place, folders.VersionFiles.at(place).stamp)
    except (TwinferError, OSError) as error:
        return Version(place, message_of(error), isinstance(error, OSError) and is_machine_fault(error))
