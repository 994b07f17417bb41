"""Image files give the pixels that OpenVINO Model Server gets from OpenCV."""

import io
import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from twinfer.runtime.analysis.signature import TensorSpec
from twinfer.runtime.dtypes import DType
from twinfer.runtime.errors import InputError
from twinfer.runtime.graph import Extent
from twinfer.service.wire import images

ANY = Extent()
RGBA = np.random.default_rng(0).integers(0, 256, (2, 5, 4), np.uint8)
GREY = np.uint8([[0, 200, 30, 90, 250], [120, 10, 240, 60, 5], [33, 77, 180, 255, 140]])


def saved(pixels, form="PNG", **options):
    image = Image.fromarray(pixels) if isinstance(pixels, np.ndarray) else pixels
    image.save(file := io.BytesIO(), form, **options)
    return file.getvalue()


def deep_png(pixels):
    """Pillow cannot write 16-bit colour."""
    height, width, channels = pixels.shape
    header = struct.pack(">IIBBBBB", width, height, 16, {1: 0, 2: 4, 3: 2, 4: 6}[channels], 0, 0, 0)
    rows = zlib.compress(b"".join(b"\0" + row.astype(">u2").tobytes() for row in pixels))
    chunks = (b"IHDR" + header, b"IDAT" + rows, b"IEND")
    framed = (struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks)
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)


def decoded(*files, shape=(ANY,) * 4, dtype=DType.f32, layout=None):
    return images.decode(np.array(files, object), TensorSpec("x", dtype, shape, layout=layout))


@pytest.mark.parametrize(
    "opencv",  # from cv2.resize of OpenCV 5.1, on GREY as floats
    [
        [[121.875, 109.062], [58.875, 181.25]],
        [[66.667, 30, 196.667], [77.083, 161.25, 88.333], [69.958, 217.5, 81.458], [47.667, 180, 178.333]],
    ],
)
def test_resizing_is_opencvs(opencv):
    shape = (1, *np.shape(opencv), 1)
    np.testing.assert_allclose(decoded(saved(GREY), shape=shape)[0, ..., 0], opencv, atol=1e-3)
    np.testing.assert_allclose(decoded(saved(GREY), shape=shape, dtype=DType.u8)[0, ..., 0], opencv, atol=0.5)


@pytest.mark.parametrize("form", ["JPEG", "PNG"])
def test_an_exif_orientation_turns_nothing(form):
    exif = Image.Exif()
    exif[0x0112] = 6
    np.testing.assert_array_equal(decoded(saved(GREY, form, exif=exif)), decoded(saved(GREY, form)))


@pytest.mark.parametrize(("channels", "order"), [(1, [0]), (2, [0, 0, 0, 1]), (3, [2, 1, 0]), (4, [2, 1, 0, 3])])
def test_16_bits_keep_their_values(channels, order):
    pixels = np.random.default_rng(0).integers(0, 1 << 16, (3, 2, channels), np.uint16)
    for dtype in (DType.u16, DType.f32):
        np.testing.assert_array_equal(decoded(deep_png(pixels), dtype=dtype)[0], pixels[..., order])
    with pytest.raises(InputError, match="cannot hold"):
        decoded(deep_png(pixels), dtype=DType.u8)


@pytest.mark.parametrize(
    ("stored", "channels", "wanted"),
    [
        (RGBA, 4, RGBA[..., [2, 1, 0, 3]]),
        (RGBA, ANY, RGBA[..., [2, 1, 0, 3]]),
        (RGBA, 3, RGBA[..., 2::-1]),
        (RGBA[..., :3], 4, np.dstack([RGBA[..., 2::-1], np.full((2, 5), 255)])),
        (RGBA[..., :3], 1, np.rint(RGBA[..., :3] @ [[0.299], [0.587], [0.114]])),
        (RGBA[..., 0], ANY, RGBA[..., :1]),
        (RGBA[..., 0], 3, RGBA[..., [0, 0, 0]]),
        (RGBA[..., :2], 4, RGBA[..., [0, 0, 0, 1]]),
    ],
)
def test_channels_follow_the_input(stored, channels, wanted):
    np.testing.assert_array_equal(decoded(saved(stored), shape=(1, 2, 5, channels))[0], wanted)


@pytest.mark.parametrize(
    ("shape", "layout", "order"),
    [
        ((1, 3, 3, 3), "[N,C,H,W]", (2, 0, 1)),
        ((1, 3, 3, 3), "[N,C,...]", (2, 0, 1)),
        ((1, 3, 3, 3), "[N,W,H,C]", (1, 0, 2)),
        ((1, 3, 3, 3), None, (0, 1, 2)),
        ((1, 3, ANY, ANY), None, (2, 0, 1)),
    ],
)
def test_the_layout_says_where_the_channels_go(shape, layout, order):
    pixels = np.arange(27, dtype=np.uint8).reshape(3, 3, 3)
    got = decoded(saved(pixels), shape=shape, layout=layout)[0]
    np.testing.assert_array_equal(got, pixels[..., ::-1].transpose(order))


def test_an_input_with_no_room_for_an_images_channels_is_refused():
    with pytest.raises(InputError, match="1, 3 or 4 channels"):
        decoded(saved(GREY), shape=(1, 5, 5, 2))


def test_a_batch_is_resized_like_its_first_image_unless_any_size_will_do():
    files = saved(GREY), saved(GREY[:2, :2])
    assert decoded(*files, shape=(2, Extent(1, 9), Extent(1, 4), 1)).shape == (2, 3, 4, 1)
    with pytest.raises(InputError, match="all of one"):
        decoded(*files)


@pytest.mark.parametrize("segment", [b"\xff\xfe\x00\x04hi", b"\xff\xe2\x00\x02", b"\xff\xed\x00\x02", b"\xff"])
def test_a_jpeg_may_begin_with_any_segment(segment):
    plain = saved(GREY, "JPEG")
    file = plain[:2] + segment + plain[2:]
    assert images.is_image(file)
    np.testing.assert_array_equal(decoded(file), decoded(plain))
