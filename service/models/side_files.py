"""The small files beside a version's model: its options, its new tensor names and its class labels."""

from pathlib import Path

from pydantic import BaseModel

from twinfer.runtime.errors import ModelError
from twinfer.service import documents
from twinfer.service.models.folders import CONFIG, LABELS, MAPPING, XML
from twinfer.service.models.options import OTHER_SERVERS_KEYS, Options

FOREIGN_CONFIG = f"{CONFIG} is not read for serving options, as its keys are those of an exporter's own file"
_WHAT = "the config"
_MAX_BYTES = 16 << 20
_EXPORTERS_KEYS = {
    *("architectures", "model_type", "transformers_version", "_name_or_path", "auto_map"),  # Transformers
    *("_class_name", "_diffusers_version"),  # Diffusers
    *("architecture", "pretrained_cfg"),  # timm
}
_OPTION_KEYS = {*Options.model_fields, "model_version_policy", *OTHER_SERVERS_KEYS}


class NameMapping(BaseModel):
    """A version's mapping_config.json, which gives new names for the model's own."""

    inputs: dict[str, str] = {}
    outputs: dict[str, str] = {}


def read_mapping(path: Path | None) -> NameMapping:
    return documents.parse(_read(path), NameMapping, MAPPING)


def read_options(path: Path | None, xml_name: str, is_new: bool = False) -> tuple[Options, list[str]]:
    """Return a version's own options, and warnings about them. Those of a new upload are checked for slips."""
    if path and is_foreign(path, xml_name):
        return Options(), [FOREIGN_CONFIG]
    document = documents.load(_read(path), _WHAT)
    options = Options.validate_new(document, _WHAT) if is_new else documents.check(document, Options, _WHAT)
    misplaced = [key for key in ("version_policy", "base_path") if getattr(options, key)]
    advice = "is not honoured in the config of one version; put it in the server's config.json"
    return options, [f"option {key!r} {advice}" for key in misplaced]


def is_foreign(path: Path, xml_name: str) -> bool:
    """Tell whether the config.json beside this .xml file was written by an exporter, and so holds no serving options.

    An upload is stored as model.xml, so beside that name it takes more to show it.
    """
    keys = documents.load(_read(path), _WHAT).keys()
    marks = len(keys & _EXPORTERS_KEYS)
    if xml_name == XML:
        return marks > 1
    return marks > 0 or len(keys - _OPTION_KEYS) > len(keys & _OPTION_KEYS)


def read_labels(path: Path | None) -> list[str]:
    """Return the class names, one to a line. Raise a ModelError unless they are UTF-8."""
    try:
        text = _read(path).decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise ModelError(f"{LABELS} is not UTF-8 (at byte {error.start}); save it as UTF-8") from None
    if "\0" in text:
        raise ModelError(f"{LABELS} is not UTF-8 text, as it holds zero bytes; save it as UTF-8")
    # A string would also be split at form feeds and the like, which would shift every later label.
    return [line.decode().rstrip() for line in text.rstrip().encode().splitlines()]


def _read(path: Path | None) -> bytes:
    if path and path.stat().st_size > _MAX_BYTES:
        raise ModelError(f"{path.name} is larger than the limit of {_MAX_BYTES} bytes")
    return path.read_bytes() if path else b""
