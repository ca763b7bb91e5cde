"""Where the pixels of lazy images come from. All crops of an image share its source."""

from __future__ import annotations

import copy
import io
import threading

import numpy as np

from ...diagnostics import decodes
from .. import engines
from ..encoded import Pixels
from ..jpeg import Jpeg
from ..plan import Box, Plan


class Source:
    """Pixels in memory, as (H, W, 3) or (H, W, 1). Nothing ever changes them."""

    def __init__(self, pixels: Pixels) -> None:
        self.whole = Plan.whole(pixels.shape[1], pixels.shape[0])  # the plan that changes nothing
        self._decoded: tuple[Pixels, Box] | None = pixels, (0, 0, *self.whole.size)

    @property
    def is_decoded(self) -> bool:
        """Whether any part has been decoded."""
        return self._decoded is not None

    def region(self, box: Box) -> tuple[Pixels, Box]:
        """Return pixels that include `box`, and the box that they fill."""
        assert self._decoded
        return self._decoded


class Fill(Source):
    """Pixels of one colour. They are made only if a kernel reads them."""

    def __init__(self, size: tuple[int, int], colour: tuple[int, ...]) -> None:
        self.colour, self.whole = colour, Plan.whole(*size)

    @property
    def is_decoded(self) -> bool:
        return True

    def region(self, box: Box) -> tuple[Pixels, Box]:
        colour = self.colour[:1] if len(set(self.colour)) == 1 else self.colour
        return filled((box[2] - box[0], box[3] - box[1]), colour), box


def filled(size: tuple[int, int], colour: tuple[int, ...]) -> Pixels:
    """Return a new array with one channel for each level in `colour`."""
    width, height = size
    pixels = np.empty((height, width * len(colour)), np.uint8)
    pixels[:] = np.frombuffer(bytes(colour) * width, np.uint8)
    return pixels.reshape(height, width, len(colour))


class _LatestImage(threading.local):
    has_many_crops = False


latest_image = _LatestImage()


class JpegSource(Source):
    """A JPEG that Pillow is sure to decode without an error, so that decoding can be postponed."""

    def __init__(self, file: Jpeg) -> None:
        self._file, self._decoded, self.whole = file, None, Plan.whole(*file.size)

    @classmethod
    def of(cls, file: object) -> JpegSource | None:
        """Return a source with its own copy of the bytes, or None if `file` is no such JPEG."""
        if isinstance(file, Jpeg) and file.orientation == 1 and engines.jpeg.cannot_fail(file.data):
            own = copy.copy(file)
            own.data = bytes(file.data)
            return cls(own)
        return None

    def region(self, box: Box) -> tuple[Pixels, Box]:
        whole = 0, 0, self._file.width, self._file.height
        decoded, had_many = self._decoded, latest_image.has_many_crops
        latest_image.has_many_crops = decoded is not None and box != whole
        if decoded:
            left, top, right, bottom = decoded[1]
            if left <= box[0] and top <= box[1] and right >= box[2] and bottom >= box[3]:
                return decoded
        if decoded or had_many:  # an image that has two crops often has many, and so has the next
            box = whole
        pixels = self._file.region(box)
        self._decoded = decoded = (self._from_pillow(), whole) if pixels is None else (pixels, box)
        return decoded

    def _from_pillow(self) -> Pixels:
        # Not `Image.open`, which would give its warnings a second time.
        with engines.using("pillow"):
            from PIL import JpegImagePlugin  # slow to import

            image = JpegImagePlugin.JpegImageFile(io.BytesIO(self._file.data)).convert("RGB")
        decodes.note_declined()
        return np.asarray(image)
