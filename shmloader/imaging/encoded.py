"""A file that the native engine has recognised from its header, but not decoded yet."""

from __future__ import annotations

from abc import ABC, abstractmethod

import numpy as np
from numpy.typing import NDArray

from .pillow import Data
from .plan import Box

Pixels = NDArray[np.uint8]  # (H, W, 3); the rows may be any distance apart


class Encoded(ABC):
    def __init__(self, data: Data, width: int, height: int, orientation: int) -> None:
        self.data = data
        self.width, self.height = width, height  # as stored
        self.orientation = orientation

    @property
    def size(self) -> tuple[int, int]:
        """Width and height once upright."""
        return (self.height, self.width) if self.orientation >= 5 else (self.width, self.height)

    @abstractmethod
    def region(self, box: Box) -> Pixels | None:
        """That part of the image as stored, or None if the file had better go to Pillow."""


class Decoded(Encoded):
    def __init__(self, pixels: Pixels) -> None:
        super().__init__(b"", pixels.shape[1], pixels.shape[0], orientation=1)
        self._pixels = pixels

    def region(self, box: Box) -> Pixels:
        left, top, right, bottom = box
        return self._pixels[top:bottom, left:right]
