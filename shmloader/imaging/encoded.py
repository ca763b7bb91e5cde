"""The interface of the image formats that the native engine decodes."""

from __future__ import annotations

from abc import ABC, abstractmethod

import numpy as np
from numpy.typing import NDArray

from .pillow import Data, Info, opened
from .plan import Box

Pixels = NDArray[np.uint8]  # (H, W, 3); the rows need not be contiguous


class Encoded(ABC):
    """An image file whose header has been read, but whose pixels are not decoded yet."""

    has_transparency = False  # `region` ignores it

    def __init__(self, data: Data, width: int, height: int, orientation: int) -> None:
        self.data = data
        self.width, self.height = width, height  # as stored
        self.orientation = orientation

    @property
    def size(self) -> tuple[int, int]:
        """The width and height after the EXIF orientation is applied."""
        return (self.height, self.width) if self.orientation >= 5 else (self.width, self.height)

    def info(self) -> Info:
        """Return the metadata that Pillow's image has once it is loaded. It decodes no pixels."""
        with opened(self.data) as header:
            return header.info

    @abstractmethod
    def region(self, box: Box) -> Pixels | None:
        """Decode a box of the image as it is stored. Returns None if Pillow must decode it."""


class Decoded(Encoded):
    """Pixels that are already in memory, with the interface of an Encoded file."""

    def __init__(self, pixels: Pixels) -> None:
        super().__init__(b"", pixels.shape[1], pixels.shape[0], orientation=1)
        self._pixels = pixels

    def region(self, box: Box) -> Pixels:
        left, top, right, bottom = box
        return self._pixels[top:bottom, left:right]
