"""Does the work of `ImageFile.load` for JPEG and PNG files, natively or from the cache.

Only what cannot fail is postponed. Any other file is decoded at once, and one that is damaged or
unusual is left to Pillow. So every error comes from the call where Pillow raises it. Pillow also
reads all metadata, and gives its warnings.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from PIL import Image, features
from PIL.JpegImagePlugin import JpegImageFile
from PIL.MpoImagePlugin import MpoImageFile
from PIL.PngImagePlugin import PngImageFile

from ..cache.pixels import Record, current_cache
from ..cache.store import key_of
from ..diagnostics import decodes
from ..imaging import png, settings
from ..imaging.jpeg import Jpeg, SoundJpeg
from ..imaging.native import CORE
from ..imaging.planned import PlannedImage
from .pending import Pending

_PNG_CHANNELS = {"L": 1, "P": 1, "RGB": 3, "RGBA": 4}
_LIBJPEG = features.version("jpg"), features.version("libjpeg_turbo")


def load_natively(image: Any) -> bool:
    """Load a file that is not loaded yet. Returns False if Pillow must do it."""
    if not _is_plain(image) or image.decoderconfig:  # `draft` sets the config
        return False
    decoder, box, _, arguments = image.tile[0]
    if type(image) is PngImageFile:
        fits = image.mode in _PNG_CHANNELS and (decoder, arguments) == ("zip", image.mode)
        fits, make_core = fits and not image.info.get("interlace"), _png_core
    else:
        fits = image.mode in ("RGB", "L") and (decoder, arguments) == ("jpeg", (image.mode, ""))
        fits, make_core = fits and type(image) is JpegImageFile, _jpeg_core
    data = _read(image) if fits and box == (0, 0, *image.size) else None
    core = None if data is None else make_core(image, data)
    if data is None or core is None:
        return False
    image.im = core
    _finish(image, data)
    return True


def _jpeg_core(image: Any, data: bytes) -> Pending | None:
    file = Jpeg.recognise(data, exif_transpose=False)
    if not file or file.size != image.size:
        return None
    if cache := current_cache():
        cache.fill(file, channels=1 if image.mode == "L" else 3)
    if sound := SoundJpeg.copy_of(file):
        return Pending(PlannedImage(sound), image.mode)
    region = file.region(file.whole)
    return Pending(region.pixels, image.mode) if region else None


def _png_core(image: Any, data: bytes) -> Any:
    (width, height), channels = image.size, _PNG_CHANNELS[image.mode]
    bodies, _ = _idat_chunks(image, data)

    def decode() -> Any:
        return png.scanlines(bodies, width, height, channels)

    rows = None
    if cache := current_cache():
        layout = "rows", image.tile[0], channels
        rows = cache.native_pixels(data, layout, width * height * channels, decode)
    rows = decode() if rows is None else rows
    if rows is None:
        return None
    if channels == 4:
        return Image.frombytes("RGBA", image.size, np.ascontiguousarray(rows).data).im
    return Pending(rows.reshape(height, width, channels), image.mode)


def load_through_cache(image: Any, original: Callable[[Any], Any]) -> Any:
    """Call `ImageFile.load` for a file that Pillow decodes, such as a CMYK or 16-bit one."""
    cache, file = current_cache(), image.fp
    data = _read(image) if cache and _is_plain(image) else None
    if not cache or data is None:
        return original(image)
    recipe = image.mode, image.size, image.tile, image.decoderconfig, image.info.get("interlace")
    key = key_of(repr((recipe, _LIBJPEG)), settings.fingerprint(), data)
    if record := cache.get(key):
        decodes.note_cached()
        image.load_prepare()
        Image.Image()._new(image.im).frombytes(record.array.data)
        _finish(image, data)
        return original(image)

    def pixels() -> Record | None:
        position, is_unchanged = file.tell(), _bytes_of(file, len(data) + 1) == data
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


def _is_plain(image: Any) -> bool:
    """Return whether the pixels depend on no earlier frame, and on no code of the user's."""
    if type(image) is PngImageFile:
        is_still = image.png is not None and image.png.im_n_frames is None
    else:
        is_still = type(image) in (JpegImageFile, MpoImageFile)
    is_stock = len(image.tile) == 1 and image.tile[0][0] not in Image.DECODERS
    return is_still and is_stock and vars(image).get(CORE) is None


def _read(image: Any) -> bytes | None:
    """Return the file, or None if it is unreadable, cut short, or far larger than its image."""
    most = 9 * image.width * image.height + (1 << 20)
    data = _bytes_of(image.fp, most)
    if data is None or len(data) >= most:  # as when a video follows the photo
        return None
    # After a cut, what Pillow does depends on the size of its reads.
    is_cut = type(image) is PngImageFile and _idat_chunks(image, data)[1] + 12 > len(data)
    return None if is_cut else data


def _bytes_of(file: Any, most: int) -> bytes | None:
    try:
        file.seek(0)
        return bytes(file.read(most))
    except Exception:  # Pillow raises it again
        return None


def _idat_chunks(image: Any, data: bytes) -> tuple[list[memoryview], int]:
    return png.idat_chunks(memoryview(data), image.tile[0][2] - 8)


def _finish(image: Any, data: bytes) -> None:
    """Do what `ImageFile.load` does once the image has its pixels."""
    if type(image) is PngImageFile:
        image.fp.seek(_idat_chunks(image, data)[1])  # type: ignore[union-attr]
        vars(image)["_PngImageFile__idat"] = 0  # the bytes that are left in the current chunk
    image.map, image.tile, image.readonly = None, [], 0
    image.load_end()
    _release(image, image.fp)


def _release(image: Any, file: Any) -> None:
    if image._exclusive_fp and image._close_exclusive_fp_after_loading:
        file.close()
    image.fp = None
