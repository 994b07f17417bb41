"""The server's config.json, which lists models and their options as OpenVINO Model Server's does.

A mistake in it never lets a model be served without its options: the last good entry stays in force, and a model that
has none is held back.
"""

import json
import logging
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path, PurePath
from typing import Any

from twinfer.runtime.errors import InputError, TwinferError
from twinfer.service import documents
from twinfer.service.errors import message_of
from twinfer.service.models.options import Latest, Options, VersionPolicy

_MODELS = "model_config_list"
_OTHER_SECTIONS = {
    "pipeline_config_list",
    "mediapipe_config_list",
    "custom_node_library_config_list",
    "custom_loader_config_list",
    "monitoring",
}
_SAVING_SECONDS = 0.2
"""The time that an editor is given to put a file back that it has taken away to save it."""

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Config:
    """What is in force of config.json."""

    models: dict[str, Options] = field(default_factory=dict)
    entry_faults: dict[str, str] = field(default_factory=dict)
    """The mistake in each entry that has one, by the model's name."""
    file_fault: str = ""
    """A mistake that leaves it unknown which models the file is about."""
    unaffected: frozenset[str] = frozenset()
    """The models without an entry that were there before `file_fault`, and that the faulty text does not name."""
    skipped: tuple[str, ...] = ()
    """Notes on the parts of the file that are passed over."""

    def fault_of(self, name: str) -> str:
        """Return the mistake that affects a model, if any does."""
        return self.entry_faults.get(name) or ("" if name in self.unaffected else self.file_fault)


class ConfigFile:
    def __init__(self, locate: Callable[[], Path], required: bool) -> None:
        """Watch the file that `locate` gives. Unless it is `required`, its absence is an empty configuration."""
        self._locate, self._required = locate, required
        self._lock = threading.Lock()
        self._config = Config()
        self._last_read: tuple[Path, bytes] | None = None
        self.known_models: frozenset[str] = frozenset()
        """The models that were last found while the file had no fault, which its owner keeps up to date."""

    def read(self) -> Config:
        """Return what is in force, after taking in any change to the file."""
        with self._lock:
            path, text, before = self._locate(), b"", self._config
            try:
                text = self._read_text(path)
                if (path, text) == self._last_read:
                    return before
                self._last_read = path, text
                self._config = _parse(text, path, before)
            except (TwinferError, OSError) as error:
                fault = message_of(error)
                if isinstance(error, OSError):
                    self._last_read, fault = None, f"{path.name} cannot be read: {error.strerror}"
                unnamed = (name for name in self.known_models - before.models.keys() if not _mentions(text, name))
                self._config = replace(before, file_fault=fault, unaffected=frozenset(unnamed))
            for note in self._config.skipped if self._config.skipped != before.skipped else ():
                logger.warning(note)
            return self._config

    def _read_text(self, path: Path) -> bytes:
        if self._config.models and self._last_read and not path.exists():
            time.sleep(_SAVING_SECONDS)
        try:
            return path.read_bytes()
        except (FileNotFoundError, NotADirectoryError):
            if self._required or path.is_symlink():
                raise
            return b"{}"


def _mentions(text: bytes, name: str) -> bool:
    return any(json.dumps(name, ensure_ascii=escaped).encode() in text for escaped in (False, True))


def _parse(text: bytes, path: Path, before: Config) -> Config:
    """Read the file's text. An entry with a mistake is taken from `before`, if that has it."""
    if not text and before.models:
        raise InputError(f"{path.name} is empty")
    document = documents.load(text, path.name)
    if text:
        json.loads(text, object_pairs_hook=partial(_refuse_repeats, path.name))
    entries = document.get(_MODELS, [])
    if not isinstance(entries, list) or (_MODELS not in document and document.keys() - _OTHER_SECTIONS):
        raise InputError(f"{path.name} needs the list {_MODELS!r}, but has the keys {list(document)[:10]}")
    models: dict[str, Options] = {}
    faults: dict[str, str] = {}
    skipped = [f"{path.name}: {key!r} is not honoured" for key in document if key != _MODELS]
    for position, entry in enumerate(entries):
        what = f"entry {position} of {path.name}"
        try:
            options = _parse_entry(entry, what, path.parent)
        except InputError as error:
            if (name := next(_guess_names(entry), None)) is None:
                raise
            faults.setdefault(name, str(error))
            continue
        if options.name in models or options.name in faults:
            faults.setdefault(options.name, f"{what} repeats the name {options.name!r}")
        else:
            models[options.name] = options
    kept = {name: before.models[name] for name in faults if name in before.models}
    return Config(kept | models, faults, skipped=tuple(skipped))


def _refuse_repeats(what: str, pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Build a JSON object, unless it gives two values for one key, of which a parser would silently drop the first."""
    last = dict(pairs)
    for key, value in pairs:
        if value is not last[key] and value != last[key]:
            raise InputError(f"{what} has the key {key!r} twice in one object")
    return last


def _parse_entry(entry: Any, what: str, folder: Path) -> Options:
    if not isinstance(entry, dict) or not isinstance(entry.get("config"), dict):
        raise InputError(f'{what} must have the form {{"config": {{"name": ...}}}}')
    for key in entry.keys() - {"config"}:
        if key in Options.model_fields or key == "model_version_policy":
            raise InputError(f'{what} has the option {key!r} beside its "config", and not inside it')
    options = Options.validate_new(entry["config"], what)
    if not all(options.name.split("/")):
        raise InputError(f"{what} needs a 'name', which does not begin or end with a slash")
    if "://" in options.base_path or "\0" in options.base_path + options.name:
        raise InputError(f"{what} has the 'base_path' {options.base_path!r}, which is not a local path")
    settled = {
        "base_path": str(folder / (options.base_path or options.name)),
        "version_policy": options.version_policy or VersionPolicy(latest=Latest()),
    }
    return options.model_copy(update=settled)


def _guess_names(entry: Any) -> Iterator[str]:
    """Yield the names of the model that a faulty entry may be about, the likeliest first."""
    if isinstance(entry, dict):
        sections = [section for section in (entry, *entry.values()) if isinstance(section, dict)]
        for key in ("name", "model_name", "base_path"):
            for text in (section.get(key) for section in sections):
                if isinstance(text, str) and (name := PurePath(text).name if key == "base_path" else text):
                    yield name
