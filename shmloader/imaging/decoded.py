"""Pixels that were decoded earlier, standing in for their file."""

from __future__ import annotations

from .encoded import Encoded, Pixels
from .plan import Box


class Decoded(Encoded):
    def __init__(self, pixels: Pixels) -> None:
        super().__init__(b"", pixels.shape[1], pixels.shape[0], orientation=1)
        self._pixels = pixels

    def region(self, box: Box) -> Pixels:
        left, top, right, bottom = box
        return self._pixels[top:bottom, left:right]
