"""Length-delimited fields of protobuf's wire format, cut out of a message or added to one without a copy.

protobuf's own classes copy a tensor's bytes twice in each direction, which for an image costs more than all the rest of
the server's work on a call. So they get only the small remainder of a message.
"""

from collections.abc import Container
from typing import NamedTuple

_LENGTH_DELIMITED = 2
_MAX_SCANNED = 512
"""The scan is in Python and on the event loop, so any further fields are left to protobuf."""
_MAX_VARINT_BITS = 35


class SplitMessage(NamedTuple):
    cut: list[tuple[int, memoryview]]
    """These are the number and the content of each field that was cut out, in the message's order."""
    rest: bytes
    """This is a message of the other fields. It may hold later fields of the wanted numbers too."""


def split_message(data: bytes, numbers: Container[int]) -> SplitMessage:
    """Cut out top-level fields. The scan stops at anything unusual, and leaves that for protobuf to read or refuse."""
    view = memoryview(data)
    cut, kept = [], []
    position = kept_from = 0
    for _ in range(_MAX_SCANNED):
        if position == len(data) or (tag := data[position]) & 0x87 != _LENGTH_DELIMITED:  # a tag of one byte
            break
        start, end = _find_content(data, position + 1)
        if end > len(data):
            break
        if tag >> 3 in numbers:
            cut.append((tag >> 3, view[start:end]))
            kept.append(view[kept_from:position])
            kept_from = end
        position = end
    return SplitMessage(cut, b"".join([*kept, view[kept_from:]]) if cut else data)


def encode_field_head(number: int, size: int) -> bytes:
    """Return the tag and the length that go before `size` bytes of a field whose number is below 16."""
    head = [number << 3 | _LENGTH_DELIMITED]
    while size > 0x7F:
        head.append(size & 0x7F | 0x80)
        size >>= 7
    head.append(size)
    return bytes(head)


def _find_content(data: bytes, position: int) -> tuple[int, int]:
    """Read the length at a position, and return where its content starts and ends: beyond the data if it is broken."""
    size = shift = 0
    while position < len(data) and shift < _MAX_VARINT_BITS:
        byte = data[position]
        position += 1
        size |= (byte & 0x7F) << shift
        if byte < 0x80:
            return position, position + size
        shift += 7
    return position, len(data) + 1
