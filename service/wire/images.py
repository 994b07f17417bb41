"""JPEG and PNG files as the input of an image model, with the pixels that OpenVINO Model Server gives it.

That server decodes a file as it is stored (OpenCV's IMREAD_UNCHANGED): in BGR order, at the file's own depth, and with
no regard for an Exif orientation. It converts to the input's type, and then resizes with OpenCV's bilinear filter.
"""

import base64
import binascii
import io
import re
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageFile

from twinfer.runtime.adaptation.layouts import YUV_PLANE, Layout
from twinfer.runtime.analysis.signature import TensorSpec, admits
from twinfer.runtime.errors import InputError, LimitError
from twinfer.runtime.graph import Extent

MAX_PIXELS = 80_000_000
"""The limit for all images of one tensor together, before and after resizing."""

_SIGNATURE = re.compile(rb"\xff\xd8\xff[\xc0-\xff]|\x89PNG")
_CHANNEL_COUNTS = (3, 1, 4)
_LUMA_OF_BGR = np.array([0.114, 0.587, 0.299], np.float32)
_LOW_BYTES = {"RGB;16B": "RGB;16L", "RGBA;16B": "RGBA;16L"}
"""Pillow keeps the high byte of a 16-bit colour. Told that the bytes are swapped, it keeps the low one."""
_DECODING_FAULTS = (OSError, ValueError, SyntaxError, binascii.Error, Image.DecompressionBombError)


class _Axes(NamedTuple):
    """The position of each of an image batch's axes in the input."""

    batch: int
    height: int
    width: int
    channels: int


_NHWC, _NCHW = _Axes(0, 1, 2, 3), _Axes(0, 2, 3, 1)


def is_image(data: bytes | memoryview) -> bool:
    return _SIGNATURE.match(bytes(data[:4])) is not None


def suit(spec: TensorSpec) -> bool:
    """Tell whether an input can take image files in place of numbers."""
    return spec.dtype.is_number and len(spec.shape or ()) == 4 and spec.layout != str(YUV_PLANE)


def decode(files: np.ndarray, spec: TensorSpec) -> np.ndarray:
    """Return a batch with one item for each file, fitted to the input. JSON carries the files in base64."""
    assert spec.shape is not None
    if not files.size:
        raise InputError(f"input {spec.name!r} needs one image or more")
    allowed = MAX_PIXELS // files.size
    pictures: list[np.ndarray] = []
    for index, file in enumerate(files.flat):
        try:
            pixels = _read_pixels(file if is_image(file) else base64.b64decode(file), allowed)
        except _DECODING_FAULTS as error:
            cause = "it is not a JPEG or PNG file" if isinstance(error, Image.UnidentifiedImageError) else error
            raise InputError(f"input {spec.name!r} takes numbers or images, but element {index}: {cause}") from None
        if not pictures:
            axes = _find_axes(spec, pixels.shape[2])
            channels = _choose_channels(spec, spec.shape[axes.channels], pixels.shape[2])
            dims = spec.shape[axes.height], spec.shape[axes.width]
            height, width = (_fit(size, dim) for size, dim in zip(pixels.shape, dims, strict=False))
            _require_pixels(height * width, allowed)
        elif any(dim == Extent() and a != b for dim, a, b in zip(dims, pixels.shape, (height, width), strict=False)):
            raise InputError(f"input {spec.name!r} takes images of any size, but those of a batch must be all of one")
        pictures.append(_resize(_convert_channels(pixels, channels), height, width, spec.dtype.is_integer))
    return spec.convert(np.ascontiguousarray(np.moveaxis(np.stack(pictures), range(4), axes)))


def _find_axes(spec: TensorSpec, stored_channels: int) -> _Axes:
    """Find the axes from the input's layout or, if that does not name the channels, from its shape."""
    layout = Layout.stated(spec.layout)
    named = [layout.find(name, 4) for name in "NHWC"]
    if named[3] is not None:
        unnamed = (axis for axis in range(4) if axis not in named)
        return _Axes(*(next(unnamed) if axis is None else axis for axis in named))
    assert spec.shape is not None
    second, last = spec.shape[1], spec.shape[3]
    is_last = last in (1, 3) or last == stored_channels or second not in _CHANNEL_COUNTS
    return _NHWC if is_last else _NCHW


def _choose_channels(spec: TensorSpec, dim: int | Extent, stored: int) -> int:
    for count in (stored, *_CHANNEL_COUNTS):
        if admits(dim, count):
            return count
    raise InputError(
        f"input {spec.name!r} cannot take an image, which has 1, 3 or 4 channels; "
        "if its channels are not where they were looked for, say where with the model's option 'layout'"
    )


def _fit(size: int, dim: int | Extent) -> int:
    """Return the size nearest to this one that a dimension admits."""
    return dim if isinstance(dim, int) else min(max(size, dim.low), dim.high or max(size, dim.low))


def _require_pixels(count: int, allowed: int) -> None:
    if count > allowed:
        raise LimitError(f"the images have more than the limit of {MAX_PIXELS} pixels")


def _open(content: bytes) -> ImageFile.ImageFile:
    return Image.open(io.BytesIO(content), formats=("JPEG", "PNG"))


def _read_pixels(content: bytes, allowed: int) -> np.ndarray:
    """Return a file's pixels as [height, width, channels]: grey, BGR or BGRA, in 8 or 16 bits."""
    with _open(content) as image:
        _require_pixels(image.width * image.height, allowed)
        stored_as = image.tile[0].args if image.tile else None
        if stored_as == "LA;16B":
            pixels = _decode_as(content, "RGBA").view(">u2").astype(np.uint16)[..., [0, 0, 0, 1]]
        elif isinstance(stored_as, str) and stored_as in _LOW_BYTES:
            pixels = np.asarray(image, np.uint16) << 8 | _decode_as(content, _LOW_BYTES[stored_as])
        elif image.mode.startswith("I"):
            return np.asarray(image, np.uint16)[..., None]
        elif image.mode in ("1", "L"):
            return np.asarray(image.convert("L"))[..., None]
        else:
            pixels = np.asarray(image.convert("RGBA" if image.has_transparency_data else "RGB"))
    return pixels[..., ::-1] if pixels.shape[2] == 3 else pixels[..., [2, 1, 0, 3]]


def _decode_as(content: bytes, raw_mode: str) -> np.ndarray:
    """Decode a PNG file as if its bytes were laid out in another of Pillow's raw modes."""
    with _open(content) as image:
        image.tile = [tile._replace(args=raw_mode) for tile in image.tile]
        return np.array(image)


def _convert_channels(pixels: np.ndarray, channels: int) -> np.ndarray:
    """Return the pixels as grey, BGR or BGRA. Alpha is dropped, or added as opaque."""
    if pixels.shape[2] == channels:
        return pixels
    if channels == 1:
        return np.rint(pixels[..., :3] @ _LUMA_OF_BGR).astype(pixels.dtype)[..., None]
    colours = np.broadcast_to(pixels[..., :3], (*pixels.shape[:2], 3))
    if channels == 3:
        return colours
    return np.dstack([colours, np.full(pixels.shape[:2], np.iinfo(pixels.dtype).max, pixels.dtype)])


def _resize(pixels: np.ndarray, height: int, width: int, rounded: bool) -> np.ndarray:
    """Interpolate between the nearest two rows and columns, by their centres. There is no antialiasing."""
    if pixels.shape[:2] == (height, width):
        return pixels
    # The axis that shrinks most goes first, so that nothing in between is larger than both the file and the result.
    for axis, size in sorted(enumerate((height, width)), key=lambda step: step[1] / pixels.shape[step[0]]):
        length = pixels.shape[axis]
        centres = np.clip((np.arange(size) + 0.5) * (length / max(size, 1)) - 0.5, 0, length - 1)
        before = centres.astype(np.intp)
        weights = (centres - before).astype(np.float32).reshape([-1, 1, 1][: 3 - axis])
        first, second = (pixels.take(near, axis, mode="clip").astype(np.float32) for near in (before, before + 1))
        pixels = first + (second - first) * weights
    return np.floor(pixels + 0.5) if rounded else pixels
