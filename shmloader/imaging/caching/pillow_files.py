"""Caches the JPEG and PNG files that Pillow decodes, such as CMYK, 16-bit and draft-mode ones.

Only the pixels are kept. Pillow still reads all metadata from the file, and gives its warnings.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from PIL import Image, JpegImagePlugin, MpoImagePlugin, PngImagePlugin, features

from ...diagnostics import decodes
from ...memory.cache import key_of
from .. import png, settings
from .store import Record, current

_JPEGS = JpegImagePlugin.JpegImageFile, MpoImagePlugin.MpoImageFile
_LIBJPEG = features.version("jpg"), features.version("libjpeg_turbo")


def load(image: Any, original: Callable[[Any], Any]) -> Any:
    """Do what `original` does, which is `ImageFile.load`, for a file that is not loaded yet."""
    if not (cache := current.get()):
        return original(image)
    file = image.fp
    if not _is_plain(image) or (data := _read(file, image.size)) is None:
        return original(image)
    end = None
    if type(image) is PngImagePlugin.PngImageFile:
        _, end = png.idat_chunks(memoryview(data), image.tile[0][2] - 8)
        if end + 12 > len(data):  # after a cut, what Pillow does depends on the size of its reads
            return original(image)
    recipe = image.mode, image.size, image.tile, image.decoderconfig, image.info.get("interlace")
    key = key_of(repr((recipe, _LIBJPEG)), settings.fingerprint(), data)
    if record := cache.get(key):
        decodes.note_cached()
        image.load_prepare()
        Image.Image()._new(image.im).frombytes(record.array.data)
        finish(image, end)
        return original(image)

    def pixels() -> Record | None:
        position, is_unchanged = file.tell(), _read(file, image.size) == data
        file.seek(position)
        copy = Image.Image()._new(image.im).tobytes()
        return Record(np.frombuffer(copy, np.uint8)) if is_unchanged else None

    is_exclusive, image._exclusive_fp = image._exclusive_fp, False  # or Pillow would close it
    try:
        access = original(image)
        cache.offer(key, image.width * image.height * len(image.getbands()), pixels)
        return access
    finally:
        image._exclusive_fp = is_exclusive
        if image.fp is None:
            _release(image, file)


def finish(image: Any, end_of_png_pixels: int | None) -> None:
    """Do what `ImageFile.load` does once the image has its pixels."""
    if end_of_png_pixels is not None:
        image.fp.seek(end_of_png_pixels)
        image._PngImageFile__idat = 0  # the bytes that are left in the current chunk
    image.map, image.tile, image.readonly = None, [], 0
    image.load_end()
    _release(image, image.fp)


def _release(image: Any, file: Any) -> None:
    if image._exclusive_fp and image._close_exclusive_fp_after_loading:
        file.close()
    image.fp = None


def _is_plain(image: Any) -> bool:
    """Return whether the pixels depend on no earlier frame, and on no code of the user's."""
    if type(image) is PngImagePlugin.PngImageFile:
        is_still = image.png is not None and image.png.im_n_frames is None
    else:
        is_still = type(image) in _JPEGS
    has_core = vars(image).get("_im", vars(image).get("im")) is not None
    is_stock = len(image.tile) == 1 and image.tile[0][0] not in Image.DECODERS
    return is_still and is_stock and not has_core


def _read(file: Any, size: tuple[int, int]) -> bytes | None:
    """Return the file, or None if it is unreadable, or far larger than its image."""
    most = 9 * size[0] * size[1] + (1 << 20)
    try:
        file.seek(0)
        data = bytes(file.read(most))
    except Exception:  # Pillow raises it again
        return None
    return data if len(data) < most else None
