"""JPEG and PNG files as the input of an image model, as OpenVINO Model Server takes them: BGR, from 0 to 255."""

import base64
import binascii
import io

import numpy as np
from PIL import Image, ImageOps

from twinfer.runtime.analysis.signature import TensorSpec
from twinfer.runtime.errors import InputError, LimitError
from twinfer.runtime.graph import Extent

MAX_PIXELS = 80_000_000
"""For all images of one tensor together, before and after resizing."""

_MAGIC = (b"\xff\xd8\xff\xdb", b"\xff\xd8\xff\xe0", b"\xff\xd8\xff\xe1", b"\xff\xd8\xff\xee", b"\x89PNG")


def is_image(data: bytes | memoryview) -> bool:
    return bytes(data[:4]) in _MAGIC


def suit(spec: TensorSpec) -> bool:
    return spec.dtype.is_number and spec.shape is not None and len(spec.shape) == 4


def decode(files: np.ndarray, spec: TensorSpec) -> np.ndarray:
    """One image for each item of the batch, resized to what the input admits. JSON carries files in base64."""
    assert spec.shape is not None
    channels_first = spec.shape[3] not in (1, 3) and spec.shape[1] in (1, 3)
    _, height, width, channels = (spec.shape[axis] for axis in ((0, 2, 3, 1) if channels_first else range(4)))
    pictures: list[np.ndarray] = []
    for index, file in enumerate(files.flat):
        try:
            pictures.append(_pixels(file, height, width, channels == 1, MAX_PIXELS // files.size))
        except (OSError, ValueError, SyntaxError, binascii.Error, Image.DecompressionBombError) as error:
            cause = "it is not a JPEG or PNG file" if isinstance(error, Image.UnidentifiedImageError) else error
            raise InputError(f"input {spec.name!r} takes numbers or images, but element {index}: {cause}") from None
    if len({picture.shape for picture in pictures}) != 1:
        raise InputError(f"input {spec.name!r} needs one image or more, all of one size")
    batch = np.stack(pictures)
    return spec.convert(np.ascontiguousarray(batch.transpose(0, 3, 1, 2) if channels_first else batch))


def _pixels(file: bytes, height: int | Extent, width: int | Extent, grey: bool, allowed: int) -> np.ndarray:
    content = file if file.startswith((b"\xff\xd8", b"\x89PNG")) else base64.b64decode(file)
    with Image.open(io.BytesIO(content), formats=("JPEG", "PNG")) as opened:
        fitted = _fit(opened.width, width) * _fit(opened.height, height)
        if max(opened.width * opened.height, fitted) > allowed:
            raise LimitError(f"the images have more than the limit of {MAX_PIXELS} pixels")
        image = ImageOps.exif_transpose(opened)
    if image.mode.startswith("I"):  # 16-bit grey, which converting would clip
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    size = _fit(image.width, width), _fit(image.height, height)
    pixels = np.asarray(image.convert("L" if grey else "RGB").resize(size, Image.Resampling.BILINEAR))
    return pixels[..., None] if grey else pixels[..., ::-1]


def _fit(size: int, dim: int | Extent) -> int:
    return dim if isinstance(dim, int) else min(max(size, dim.low), dim.high or max(size, dim.low))
