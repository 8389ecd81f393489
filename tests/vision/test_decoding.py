"""However an image was saved, it has the pixels that a viewer shows."""

import io
import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from tilewave.errors import InvalidTypeError, InvalidValueError
from tilewave.vision import decoding

RED, WHITE = (200, 30, 30), (255, 255, 255)


def flag(left=RED, right=WHITE, mode="RGB"):
    image = Image.new(mode, (64, 32), right)
    image.paste(left, (0, 0, 32, 32))
    return image


def saved(image, format, **options):
    image.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def turned(format):
    exif = Image.Exif()
    exif[0x0112] = 6
    return saved(flag().rotate(90, expand=True), format, exif=exif)


def with_palette(format):
    image = flag(1, 0, "P")
    image.putpalette([0, 0, 0, *RED])
    return saved(image, format, transparency=0)


CLEAR = flag((*RED, 255), (0, 0, 0, 0), "RGBA")
SAVED = {
    **{format: saved(flag(), format) for format in ("PNG", "JPEG", "WEBP", "GIF")},
    **{f"turned {format}": turned(format) for format in ("PNG", "JPEG", "WEBP")},
    **{f"transparent {format}": saved(CLEAR, format) for format in ("PNG", "WEBP")},
    **{f"palette {format}": with_palette(format) for format in ("PNG", "GIF")},
    "colour key": saved(flag(right=(1, 2, 3)), "PNG", transparency=(1, 2, 3)),
    "CMYK": saved(flag().convert("CMYK"), "JPEG"),
    "progressive": saved(flag(), "JPEG", progressive=True),
    "animated": saved(flag(), "GIF", save_all=True, append_images=[flag(WHITE, RED)]),
    "two frames of a phone": saved(flag(), "MPO", save_all=True, append_images=[flag(WHITE, RED)]),
}
GREY = {
    "8 bits": saved(flag(100, 255, "L"), "JPEG"),
    "16 bits": saved(Image.fromarray(np.array(flag(100, 255, "L")).astype(np.uint16) * 257), "PNG"),
    "transparent": saved(flag((100, 255), (0, 0), "LA"), "PNG"),
}


@pytest.mark.parametrize("name", [*SAVED, *(f"grey {name}" for name in GREY)])
def test_ways_of_saving(name):
    data, left = (SAVED[name], RED) if name in SAVED else (GREY[name.removeprefix("grey ")], (100,) * 3)
    for given in (data, Image.open(io.BytesIO(data))):
        image = decoding.decoded(given)
        assert (image.mode, image.size) == ("RGB", (64, 32))
        assert np.abs(np.array([image.getpixel((8, 16)), image.getpixel((56, 16))]) - [left, WHITE]).max() < 8


def claiming(width, height):
    """A PNG file whose header has that size."""
    data = SAVED["PNG"]
    header = b"IHDR" + struct.pack(">II", width, height) + data[24:29]
    return data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:]


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (b"", "is not PNG, JPEG, WebP or GIF"),
        (b"<svg/>", "is not PNG"),
        (saved(flag(), "TIFF"), "is not PNG"),
        *((SAVED[format][: len(SAVED[format]) * 2 // 3], "damaged") for format in ("PNG", "JPEG", "WEBP", "GIF")),
        (claiming(8000, 7000), "8000 x 7000 pixels"),
        (claiming(60000, 60000), "more pixels than the limit"),
        (claiming(4000, 2), "200 times as long"),
        (bytes(decoding.MAX_BYTES + 1), "larger than the limit"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_shown_is_refused(given, message):
    with pytest.raises(InvalidValueError, match=message):
        decoding.decoded(decoding.contents(given))


def test_only_a_path_object_is_opened(tmp_path):
    (path := tmp_path / "a.png").write_bytes(SAVED["PNG"])
    assert decoding.contents(path) == SAVED["PNG"]
    with pytest.raises(InvalidTypeError, match="a PIL image, bytes or a Path"):
        decoding.contents(str(path))
    with pytest.raises(InvalidValueError, match="No such file"):
        decoding.contents(tmp_path / "b.png")
