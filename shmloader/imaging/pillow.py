"""The Pillow engine. It defines the correct pixels, and decodes what the native engine cannot."""

from __future__ import annotations

import io
import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError
from PIL.Image import Transpose

from ..diagnostics import timing
from ..errors import ImageError, describe_start
from . import modes, tiff
from .plan import Box, Conversion, Form, Plan, table_for

Data = bytes | bytearray | memoryview
Info = dict[Any, Any]  # an image's metadata, as in `Image.info`

_UPRIGHT = {
    2: Transpose.FLIP_LEFT_RIGHT,
    3: Transpose.ROTATE_180,
    4: Transpose.FLIP_TOP_BOTTOM,
    5: Transpose.TRANSPOSE,
    6: Transpose.ROTATE_270,
    7: Transpose.TRANSVERSE,
    8: Transpose.ROTATE_90,
}
_MAY_HOLD_ORIENTATION = {"exif", "Raw profile type exif", "xmp", "XML:com.adobe.xmp"}


@contextmanager
def opened(data: Data) -> Iterator[Image.Image]:
    """Yield the image with its header read. Errors within the block become ImageError."""
    try:
        with _open(data) as image:
            yield image
    except UnidentifiedImageError:
        start = bytes(data[:32])
        hint = tiff.UNREADABLE if start.startswith(tiff.STARTS) else describe_start(start)
        raise ImageError(f"not an image that Pillow can read; {hint}") from None
    except Image.DecompressionBombError as error:
        raise ImageError(f"{error} To allow it, raise PIL.Image.MAX_IMAGE_PIXELS.") from error
    except (ImageError, MemoryError):
        raise
    except Exception as error:
        raise ImageError(_explained(str(error))) from error


def _explained(reason: str) -> str:
    """Return the message for an error of Pillow's, with a remedy if there is one."""
    for limit in ("MAX_TEXT_CHUNK", "MAX_TEXT_MEMORY"):
        if limit in reason:
            return (
                "the PNG's colour profile (ICC) or text is larger than Pillow allows. To load it, "
                f"raise PIL.PngImagePlugin.{limit}."
            )
    if reason.startswith("image file is truncated"):
        return (
            f"damaged image: {reason}. It lacks its last pixels, or only its end marker. To load "
            "what is there, set PIL.ImageFile.LOAD_TRUNCATED_IMAGES = True."
        )
    return f"damaged or unsupported image: {reason}"


def _open(data: Data) -> Image.Image:
    try:
        return Image.open(io.BytesIO(data))
    except UnidentifiedImageError:  # Pillow can miss a plugin that another thread is loading
        return Image.open(io.BytesIO(data))


@timing.timed(timing.DECODING)
def decode(
    data: Data, exif_transpose: bool, mode: str = "RGB", background: modes.Colour | None = None
) -> Image.Image:
    """Return a fully decoded image. Its `info` is the file's, and needs `info_for_steps`."""
    with opened(data) as image:
        if image.format == "TIFF":
            tiff.check(image, mode)
        bits = modes.stored_bits(image)
        image.load()
        timing.note_file(image.format, image.size)
        turn = _UPRIGHT.get(orientation(image)) if exif_transpose else None
        result = modes.convert(image, bits, mode, background)
    modes.warn_of_lost_contrast(image, bits)
    result.info = image.info
    return result if turn is None else result.transpose(turn)


def info_for_steps(info: Info, exif_transpose: bool) -> Info:
    """Return a file's metadata without what decoding has applied, so that no step repeats that."""
    info = {key: value for key, value in info.items() if key != "transparency"}
    if not exif_transpose or _MAY_HOLD_ORIENTATION.isdisjoint(info):
        return info
    try:
        return ImageOps.exif_transpose(pixel_with("L", info)).info
    except Exception:  # an image with broken metadata is still usable
        return {key: value for key, value in info.items() if key not in _MAY_HOLD_ORIENTATION}


def pixel_with(mode: str, info: Info) -> Image.Image:
    """Return an image of one pixel. It shows cheaply what an operation does to metadata."""
    image = Image.new(mode, (1, 1))
    image.info = info
    return image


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


def pixels_of_core(core: Any, box: Box | None = None) -> NDArray[np.uint8]:
    """Return a copy of the pixels of an image's C object, which has 1 or 3 bytes in a pixel.

    This is what `crop` and `tobytes` do, but with one copy in place of three.
    """
    left, top, right, bottom = box or (0, 0, *core.size)
    shape = bottom - top, right - left, 1 if core.mode in ("L", "P") else 3
    encoder = Image.core.raw_encoder(core.mode, core.mode)  # type: ignore[attr-defined]
    encoder.setimage(core, (left, top, right, bottom))
    return np.frombuffer(encoder.encode(math.prod(shape))[2], np.uint8).reshape(shape)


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
    if (table := table_for(conversion)) is not None:
        for channel, plane in enumerate(np.moveaxis(out, -1 if conversion.channels_last else 0, 0)):
            plane[...] = table[channel].take(pixels[..., channel])
        return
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
