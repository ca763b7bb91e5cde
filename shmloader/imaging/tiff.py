"""Refuses the TIFF files of which Pillow would give noise, or only a part, without an error."""

from __future__ import annotations

from typing import Any

from PIL.ExifTags import Base

from ..errors import ImageError, warn

STARTS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_REMEDY = "Load such files in a dataset of your own, with a library such as tifffile."
UNREADABLE = f"it is a TIFF that is damaged, or has more bands or bits than a photo. {_REMEDY}"

_BAND_BY_BAND, _UNCOMPRESSED, _RGB = 2, 1, 2
_ALPHA = (1, 2)  # the values of ExtraSamples for the two kinds of transparency
_PREVIEW_OR_MASK = 0b101  # bits of NewSubfileType


def check(image: Any, mode: str) -> None:
    """Raise ImageError unless `mode` can hold what the file means. Call it before `load`."""
    tags = image.tag_v2
    bands, bits = tags.get(Base.SamplesPerPixel, 1), max(tags.get(Base.BitsPerSample, (1,)))
    is_planar = bands > 1 and tags.get(Base.PlanarConfiguration) == _BAND_BY_BAND
    if is_planar and bits > 8 and tags.get(Base.Compression, _UNCOMPRESSED) == _UNCOMPRESSED:
        raise ImageError(
            f"the TIFF stores its {bits}-bit bands one after another (planar), which Pillow "
            f"misreads. Save it with interleaved pixels or with compression. {_REMEDY}"
        )
    _check_extra_bands(image, bands, mode)
    if image.is_animated and _has_further_page(image):
        raise ImageError(f"the TIFF has several pages, and a sample is one image. {_REMEDY}")


def _check_extra_bands(image: Any, bands: int, mode: str) -> None:
    extras = image.tag_v2.get(Base.ExtraSamples, ())
    colours = len(set(image.getbands()) - set("AaX")) if image.mode != "LAB" else 3
    is_kept = mode == "RGBA" and "A" in image.mode and bands == colours + 1
    if is_kept or bands <= colours + any(extra in _ALPHA for extra in extras):
        return
    if mode == "RGBA" or image.tag_v2.get(Base.PhotometricInterpretation) != _RGB:
        raise ImageError(f"the TIFF has {bands} bands, and not all of them would load. {_REMEDY}")
    warn(f"A TIFF has bands beyond red, green and blue, which are left out. {_REMEDY}")


def _has_further_page(image: Any) -> bool:
    """Return whether the second page is more than a preview or a mask of the first."""
    width, height = image.size
    image.seek(1)
    is_smaller = 2 * image.width * image.height <= width * height
    is_further = not (is_smaller or image.tag_v2.get(Base.NewSubfileType, 0) & _PREVIEW_OR_MASK)
    image.seek(0)
    return is_further
