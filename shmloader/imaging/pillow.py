"""The Pillow engine. It defines the correct pixels, and decodes what the native engine cannot."""

from __future__ import annotations

import io
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, UnidentifiedImageError
from PIL.Image import Transpose

from ..errors import ImageError
from .plan import Conversion, Form, Plan

Data = bytes | bytearray | memoryview

_UPRIGHT = {
    2: Transpose.FLIP_LEFT_RIGHT,
    3: Transpose.ROTATE_180,
    4: Transpose.FLIP_TOP_BOTTOM,
    5: Transpose.TRANSPOSE,
    6: Transpose.ROTATE_270,
    7: Transpose.TRANSVERSE,
    8: Transpose.ROTATE_90,
}


@contextmanager
def opened(data: Data) -> Iterator[Image.Image]:
    """Yield the image with its header read. Errors within the block become ImageError."""
    try:
        with _open(data) as image:
            yield image
    except UnidentifiedImageError:
        start = f"it starts with {bytes(data[:16])!r}" if len(data) else "it is empty"
        raise ImageError(f"not an image that Pillow can read; {start}") from None
    except Image.DecompressionBombError as error:
        raise ImageError(f"{error} To allow it, raise PIL.Image.MAX_IMAGE_PIXELS.") from error
    except MemoryError:
        raise
    except Exception as error:
        raise ImageError(f"damaged or unsupported image: {error}") from error


def _open(data: Data) -> Image.Image:
    try:
        return Image.open(io.BytesIO(data))
    except UnidentifiedImageError:  # Pillow can miss a plugin that another thread is loading
        return Image.open(io.BytesIO(data))


def decode(data: Data, exif_transpose: bool) -> Image.Image:
    """Return a fully decoded RGB image, without its metadata."""
    with opened(data) as image:
        image.load()
        turn = _UPRIGHT.get(orientation(image)) if exif_transpose else None
        rgb = _to_rgb(image)
    rgb.info = {}  # otherwise a user's own exif_transpose would turn the image again
    return rgb if turn is None else rgb.transpose(turn)


def orientation(image: Image.Image) -> int:
    """Return the EXIF orientation in the part of the file that has been read. 1 is upright."""
    try:
        # Call the base method. The PNG plugin's version decodes the pixels to search after them.
        value = Image.Image.getexif(image).get(ExifTags.Base.Orientation)
        return int(value) if value is not None and value in _UPRIGHT else 1
    except Exception:  # an image with broken metadata is still usable
        return 1


def header_orientation(data: Data) -> int:
    """Return the EXIF orientation of a file, without decoding its pixels."""
    with opened(data) as image:
        return orientation(image)


def allows_native(format: str, width: int, height: int) -> bool:
    """Return False if the image exceeds Pillow's size limit, or a user's plugin reads `format`."""
    limit = Image.MAX_IMAGE_PIXELS
    if limit is not None and width * height > limit:
        return False
    return format not in Image.OPEN or is_builtin_opener(Image.OPEN[format][0])


def is_builtin_opener(opener: object) -> bool:
    """Return whether a format's opener is part of Pillow, and not of a plugin."""
    return getattr(opener, "__module__", "").startswith("PIL.")


def _to_rgb(image: Image.Image) -> Image.Image:
    """Convert an image to RGB. 16-bit values are scaled to 8 bits, where Pillow would clip them."""
    if image.mode == "RGB":
        return image
    bits = getattr(image, "tag_v2", {}).get(ExifTags.Base.BitsPerSample, (0,))[0]
    if image.mode.startswith("I;16") or (image.mode == "I" and image.format in ("PNG", "PPM")):
        image = Image.fromarray((np.asarray(image) >> ((bits or 16) - 8)).astype(np.uint8))
    elif image.mode == "I" and bits == 16:  # a signed TIFF
        image = Image.fromarray(((np.asarray(image) >> 8) + 128).astype(np.uint8))
    image.info.pop("transparency", None)  # it changes no colour, but makes convert() warn
    return image.convert("RGB")


def render(image: Image.Image, plan: Plan) -> Image.Image:
    """Run a plan step by step on an image of any mode, and return the result."""
    x, y = plan.x, plan.y
    image = _cut(image, x.start, y.start, x.length, y.length, x.flip_before, y.flip_before)
    if plan.resample is not None:
        image = image.resize((x.scaled, y.scaled), plan.resample)
    return _cut(image, x.offset, y.offset, x.size, y.size, x.flip_after, y.flip_after)


def write(image: Image.Image, plan: Plan, out: NDArray[Any], conversion: Conversion) -> None:
    """Run a plan on an RGB image, and write the result to `out`."""
    pixels = np.asarray(render(image, plan))
    out[...] = pixels if conversion.form == Form.HWC else pixels.transpose(2, 0, 1)
    if conversion.form == Form.FLOAT:
        out /= np.float32(255)
        out -= np.array(conversion.mean, np.float32)[:, None, None]
        out /= np.array(conversion.std, np.float32)[:, None, None]


def _cut(
    image: Image.Image, left: int, top: int, width: int, height: int, flip_x: bool, flip_y: bool
) -> Image.Image:
    """Crop an image, and then flip it."""
    if (width, height) != image.size:
        image = image.crop((left, top, left + width, top + height))
    if flip_x:
        image = image.transpose(Transpose.FLIP_LEFT_RIGHT)
    return image.transpose(Transpose.FLIP_TOP_BOTTOM) if flip_y else image
