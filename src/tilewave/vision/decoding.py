"""Takes an image from its bytes to upright RGB pixels, within limits that are checked first."""

import hashlib
import io
from pathlib import Path

from PIL import Image, ImageOps, UnidentifiedImageError

from tilewave.errors import InvalidTypeError, InvalidValueError

MAX_BYTES = 20 * 2**20
MAX_PIXELS = 50_000_000
MAX_ASPECT_RATIO = 200

_FORMATS = ("PNG", "JPEG", "WEBP", "GIF")


def contents(source: object) -> bytes | Image.Image:
    if isinstance(source, Path):
        try:
            with source.open("rb") as file:
                return contents(file.read(MAX_BYTES + 1))
        except OSError as error:
            raise InvalidValueError(f"the image {source} cannot be read: {error.strerror}") from None
    if isinstance(source, Image.Image):
        return decoded(source)
    if not isinstance(source, bytes | bytearray):
        raise InvalidTypeError(f"an image is {type(source).__name__}; it must be a PIL image, bytes or a Path")
    if len(source) > MAX_BYTES:
        raise InvalidValueError(f"an image is larger than the limit of {MAX_BYTES} bytes")
    return bytes(source)


def digest(given: bytes | Image.Image) -> bytes:
    return hashlib.sha256(given if isinstance(given, bytes) else str(given.size).encode() + given.tobytes()).digest()


def decoded(given: bytes | Image.Image) -> Image.Image:
    """Of an animation, the first frame. What is transparent becomes white."""
    try:
        image = Image.open(io.BytesIO(given), formats=_FORMATS) if isinstance(given, bytes) else given
        _check_size(*image.size)
        image = ImageOps.exif_transpose(image)
        if image.mode.startswith("I;16"):  # which converting would clip
            image = image.point(lambda level: level / 257).convert("L")
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        return image.convert("RGB")
    except (InvalidValueError, MemoryError):
        raise
    except UnidentifiedImageError:
        raise InvalidValueError("an image is damaged, or is not PNG, JPEG, WebP or GIF") from None
    except Image.DecompressionBombError:
        raise InvalidValueError(f"an image has more pixels than the limit of {MAX_PIXELS}") from None
    except Exception as error:  # each of Pillow's decoders raises its own kinds
        raise InvalidValueError(f"an image is damaged: {error}") from None


def _check_size(width: int, height: int) -> None:
    if not 0 < width * height <= MAX_PIXELS or max(width, height) > MAX_ASPECT_RATIO * min(width, height):
        raise InvalidValueError(
            f"an image has {width} x {height} pixels; the limits are {MAX_PIXELS} pixels, and one side "
            f"{MAX_ASPECT_RATIO} times as long as the other"
        )
