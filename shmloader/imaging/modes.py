"""Converts a decoded image of any mode and depth to 8-bit RGB, RGBA or grey."""

from __future__ import annotations

import numbers
from contextlib import suppress
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageColor

from ..errors import OptionError, warn
from ..options import one_of

Colour = tuple[int, int, int]

_MAY_HAVE_ALPHA = ("P", "PA", "LA", "La", "RGBA", "RGBa")
_DARK = 64  # the levels that 14 bits give when they are scaled as 16

# The texts name no file and no value, so that a dataset gives each warning only once.
_REMEDY = "or load them with a dataset of your own that applies the range that you know."
_FEW_BITS = (
    "A 16-bit image uses at most a quarter of its range, as when a camera stores 10, 12 or 14 "
    "bits in 16. It is scaled to 8 bits by the full range, and so loses most of its contrast. "
    f"Scale such files to the full 16-bit range or to 8 bits, {_REMEDY}"
)
_UNKNOWN_RANGE = (
    "An image of {} values does not say what its range is. The values are taken as levels from 0 "
    "to 255, so this image is clipped or nearly black. Convert such files to 8 or 16 bits, "
    + _REMEDY
)


def check(mode: str, background: Any) -> Colour | None:
    """Return the background as (red, green, blue). Raises OptionError if an option is invalid."""
    one_of("mode", mode, ("RGB", "RGBA", "L"))
    if background is None:
        return None
    with suppress(TypeError, ValueError):
        levels = ImageColor.getrgb(background) if isinstance(background, str) else background
        levels = [levels] * 3 if isinstance(levels, numbers.Number) else list(levels)
        if all(map(_is_level, levels)) and levels[3:] in ([], [255]):
            red, green, blue = map(int, levels[:3])
            return red, green, blue
    raise OptionError(
        'background must be an opaque colour: a name such as "white", or one or three whole '
        f"numbers from 0 to 255, not {background!r}"
    )


def _is_level(value: object) -> bool:
    is_whole = isinstance(value, numbers.Integral) and not isinstance(value, bool)
    return is_whole and value in range(256)


def stored_bits(image: Image.Image) -> int:
    """Return the bits of each integer level in the file, if they are 9 to 16, or else 8.

    Call it before the image is loaded. Pillow reduces 16-bit colour to 8 bits while it loads.
    """
    bits: int = getattr(image, "tag_v2", {}).get(ExifTags.Base.BitsPerSample, (0,))[0]
    if image.mode.startswith("I;16") or (image.mode == "I" and image.format in ("PNG", "PPM")):
        return bits or 16
    if image.format == "PNG":
        return 16 if ";16" in str(getattr(image, "tile", "")) else 8
    return 16 if bits == 16 and image.mode != "F" else 8


def convert(image: Image.Image, bits: int, mode: str, background: Colour | None) -> Image.Image:
    """Convert an image to `mode`. It may change the image's `info`, or return the same image."""
    if bits > 8 and image.mode.startswith("I"):
        image = _scaled_to_8_bits(image, bits)
    elif image.mode == "LAB":  # Pillow cannot convert it to grey directly
        image = image.convert("RGB")
    if background and (image.mode in _MAY_HAVE_ALPHA or "transparency" in image.info):
        behind = Image.new("RGBA", image.size, background)
        image = Image.alpha_composite(behind, image.convert("RGBA"))
    if mode != "RGBA":
        image.info.pop("transparency", None)  # it changes no colour, but makes convert() warn
    return image if image.mode == mode else image.convert(mode)


def _scaled_to_8_bits(image: Image.Image, bits: int) -> Image.Image:
    """Keep the highest 8 bits of each level, where Pillow would clip it."""
    levels = np.asarray(image)
    is_signed = image.mode == "I" and image.format not in ("PNG", "PPM")
    grey = Image.fromarray(((levels >> (bits - 8)) + 128 * is_signed).astype(np.uint8))
    if (transparent := image.info.get("transparency")) is not None:
        grey.putalpha(Image.fromarray(levels != transparent))
    return grey


def warn_of_lost_contrast(image: Image.Image, bits: int) -> None:
    """Give a warning if a loaded image has levels that `convert` flattens or clips."""
    if bits == 8 and image.mode not in ("F", "I"):
        return
    levels = np.atleast_3d(np.asarray(image))[..., :3]
    low, high = float(levels.min()), float(levels.max())
    if bits > 8:
        shift = bits - 8 if image.mode.startswith("I") else 0
        if 0 < max(high, -low) < _DARK << shift:
            warn(_FEW_BITS)
    elif not 0 <= low <= high <= 255 or (image.mode == "F" and 0 < high < _DARK):
        warn(_UNKNOWN_RANGE.format("float" if image.mode == "F" else "32-bit integer"))
