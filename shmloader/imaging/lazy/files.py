"""Does the work of `ImageFile.load` for the JPEG and PNG files that the native engine decodes.

Only what cannot fail is postponed. Any other file is decoded at once, and one that is damaged or
unusual is left to Pillow. So every error comes from the call where Pillow raises it.
"""

from __future__ import annotations

import functools
from typing import Any

import numpy as np
from PIL import Image, JpegImagePlugin, PngImagePlugin

from .. import png
from ..caching import native_files, pillow_files
from ..jpeg import Jpeg
from .pending import CORE, Pending
from .sources import JpegSource, Source

_PNG_CHANNELS = {"L": 1, "P": 1, "RGB": 3, "RGBA": 4}


def load(image: Any) -> bool:
    """Load a file that is not loaded yet. Returns False if Pillow must do it."""
    if type(image) not in (JpegImagePlugin.JpegImageFile, PngImagePlugin.PngImageFile):
        return False
    if len(image.tile) != 1 or image.decoderconfig or not image.fp:  # `draft` sets the config
        return False
    decoder, box, _, arguments = image.tile[0]
    if decoder in Image.DECODERS or box != (0, 0, *image.size) or vars(image).get(CORE) is not None:
        return False
    end = None
    if type(image) is JpegImagePlugin.JpegImageFile and image.mode in ("RGB", "L"):
        core = (decoder, arguments) == ("jpeg", (image.mode, "")) and _load_jpeg(image)
    elif type(image) is PngImagePlugin.PngImageFile and image.mode in _PNG_CHANNELS:
        is_plain = (
            image.png is not None
            and image.png.im_n_frames is None
            and not image.info.get("interlace")
        )
        if not is_plain or (decoder, arguments) != ("zip", image.mode):
            return False
        core, end = _load_png(image)
    else:
        return False
    if core is False:
        return False
    image.im = core
    pillow_files.finish(image, end)
    return True


def _read(image: Any) -> bytes:
    """Return the file, unless it is far larger than its image, as when a video follows."""
    image.fp.seek(0)
    return bytes(image.fp.read(5 * image.width * image.height + (1 << 20)))


def _load_jpeg(image: Any) -> Any:
    """Return a Pending, or False."""
    file = Jpeg.recognise(_read(image), exif_transpose=False)
    if not file or file.size != image.size:
        return False
    cached = native_files.whole(file, channels=1 if image.mode == "L" else 3)
    source = JpegSource.of(file) if cached is None else Source(cached)
    if not source:
        if (pixels := file.region((0, 0, *file.size))) is None:
            return False
        source = Source(pixels)
    return Pending(source, source.whole, image.mode)


def _load_png(image: Any) -> tuple[Any, int]:
    """Return a Pending, a core or False, and the offset of the chunks that follow the pixels."""
    (width, height), channels = image.size, _PNG_CHANNELS[image.mode]
    data = memoryview(_read(image))
    bodies, end = png.idat_chunks(data, image.tile[0][2] - 8)
    if end + 12 > len(data):  # after a cut, what Pillow does depends on the size of its reads
        return False, end
    decode = functools.partial(png.scanlines, bodies, width, height, channels)
    layout = "rows", image.tile[0], channels
    rows = native_files.pixels_of(data, layout, width * height * channels, decode)
    if rows is None and (rows := decode()) is None:
        return False, end
    if channels == 4:
        return Image.frombytes("RGBA", image.size, np.ascontiguousarray(rows).data).im, end
    source = Source(rows.reshape(height, width, channels))
    return Pending(source, source.whole, image.mode), end
