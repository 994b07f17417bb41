"""Turns a file into an XML tree, or says what the file is instead."""

import codecs
import re
from pathlib import Path
from xml.etree.ElementTree import Element, ParseError, TreeBuilder
from xml.parsers.expat import errors as expat_errors

from defusedxml import DefusedXmlException
from defusedxml.ElementTree import DefusedXMLParser

from twinfer.runtime import limits
from twinfer.runtime.errors import LimitError, ModelError

HEAD_BYTES = 1024
"""This many bytes at the start of a file are enough to tell what it is."""

# UTF-32 comes first, as its little-endian mark begins with UTF-16's.
_WIDE_ENCODINGS = ("utf-32-le", "utf-32-be", "utf-16-le", "utf-16-be")
_DECLARED_ENCODING = re.compile(rb"""\s*<\?xml[^>]*\sencoding\s*=\s*["']([\w.-]+)["']""")
_PADDING = "\ufeff \t\r\n\0\x1a"
_IMPOSTORS = {
    re.compile(rb"(\xef\xbb\xbf)?version https://git-lfs\.github\.com/spec/"): (
        "a Git LFS pointer, not the file that it points to; fetch that with `git lfs pull`"
    ),
    re.compile(rb"(?i)\s*<(!doctype\s+html|html[\s>])"): "a web page; download the raw file instead",
}
_BINARY_FORMATS = {
    re.compile(rb"PK\x03\x04"): "a zip archive; unpack it first",
    re.compile(rb"\x1f\x8b"): "compressed with gzip; unpack it first",
    re.compile(rb"\x08[\x01-\x1f][\x12\x1a\x22\x28\x32\x3a]"): "an ONNX model; convert it to IR with OpenVINO's `ovc`",
}
_CUT_SHORT = {
    expat_errors.codes[message]
    for message in (
        expat_errors.XML_ERROR_NO_ELEMENTS,
        expat_errors.XML_ERROR_UNCLOSED_TOKEN,
        expat_errors.XML_ERROR_PARTIAL_CHAR,
    )
}


def parse(path: Path) -> Element:
    """Parse an IR's XML and return its root element."""
    try:
        with path.open("rb") as file:
            head = file.read(HEAD_BYTES)
            encoding = _find_encoding(head)
            _check_is_xml(head, encoding)
            data = head + file.read(limits.XML_BYTES)
    except OSError as error:
        raise ModelError(f"cannot read the XML file {path.name!r}: {error.strerror}") from None
    if len(data) > limits.XML_BYTES:
        raise LimitError(f"the XML file is larger than the limit of {limits.XML_BYTES:,} bytes")
    return _build_tree(_decode(data, encoding).strip(_PADDING))


def impostor(head: bytes) -> str | None:
    """Say what a failed download left in place of a file, or return None if the file looks real."""
    return next((what for pattern, what in _IMPOSTORS.items() if pattern.match(head)), None)


def _find_encoding(head: bytes) -> str:
    """Return the XML's encoding.

    The bytes outrank the declaration, which editors leave as it was when they re-encode.
    """
    for encoding in _WIDE_ENCODINGS:
        if head.startswith(("\ufeff".encode(encoding), "<".encode(encoding))):
            return encoding
    if not (declared := _DECLARED_ENCODING.match(head)):
        return "utf-8"
    name = declared[1].decode()
    try:
        return name if b"<?xml".decode(name, "replace") == "<?xml" else "utf-8"
    except (LookupError, ValueError):
        raise ModelError(f"the XML file declares the unknown encoding {name!r}") from None


def _check_is_xml(head: bytes, encoding: str) -> None:
    if not head:
        raise ModelError("the XML file is empty")
    if what := impostor(head):
        raise ModelError(f"the XML file is {what}")
    start = head.decode(encoding, "replace").lstrip(_PADDING)
    if start.startswith("<") or (not start and b"\0" not in head):
        return
    for pattern, what in _BINARY_FORMATS.items():
        if pattern.match(head):
            raise ModelError(f"the XML file is not XML but {what}")
    if "".join(start.split()).isprintable() and b"\0" not in head and "\ufffd" not in start[:-1]:
        raise ModelError(f"the XML file is not XML: it begins with {start[:20]!r}")
    raise ModelError("the XML file is not XML but binary data; are the XML and the bin swapped?")


def _decode(data: bytes, encoding: str) -> str:
    try:
        return codecs.decode(data, encoding)
    except UnicodeDecodeError as error:
        raise ModelError(
            f"the XML file is not valid {encoding.upper()} at byte {error.start:,}: "
            "it is binary or truncated, or in an encoding that it does not declare"
        ) from None


class _BoundedBuilder:
    """This builder makes the element tree, and stops as soon as it outgrows a limit."""

    def __init__(self) -> None:
        self._builder = TreeBuilder()
        self._depth = self._elements = self._layers = 0
        self.data, self.close = self._builder.data, self._builder.close

    def start(self, tag: str, attributes: dict[str, str]) -> None:
        self._depth += 1
        self._elements += 1
        self._layers += tag == "layer"
        if self._depth > limits.XML_DEPTH:
            raise LimitError(f"the XML is nested deeper than the limit of {limits.XML_DEPTH} levels")
        if self._elements > limits.XML_ELEMENTS:
            raise LimitError(f"the XML has more elements than the limit of {limits.XML_ELEMENTS:,}")
        if self._layers > limits.LAYERS:
            raise LimitError(f"the model has more layers than the limit of {limits.LAYERS:,}")
        self._builder.start(tag, attributes)

    def end(self, tag: str) -> None:
        self._depth -= 1
        self._builder.end(tag)


def _build_tree(text: str) -> Element:
    parser = DefusedXMLParser(target=_BoundedBuilder(), forbid_dtd=True)
    try:
        parser.feed(text)
        root: Element = parser.close()
    except DefusedXmlException:
        raise ModelError("the XML has a DOCTYPE, which is refused: no IR needs one, or its entities") from None
    except ParseError as error:
        fault = "truncated" if error.code in _CUT_SHORT else "not well-formed"
        raise ModelError(f"the XML file is {fault}: {error}") from None
    except UnicodeEncodeError:
        raise ModelError("the XML file holds a lone surrogate, which is no character") from None
    return root
