"""Where an image's pixels come from. All crops of an image share its source."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from .pillow import Data, Info, opened
from .plan import Box

Pixels = NDArray[np.uint8]  # (H, W, C); the rows need not be contiguous


class Region(NamedTuple):
    """Some of a source's pixels, and the box that they fill."""

    pixels: Pixels
    box: Box

    def includes(self, box: Box) -> bool:
        left, top, right, bottom = self.box
        return left <= box[0] and top <= box[1] and right >= box[2] and bottom >= box[3]


class PixelSource:
    """Pixels with 1 or 3 channels, which nothing ever changes.

    This base class has them in memory. A subclass makes a region when it is first needed.
    """

    def __init__(self, width: int, height: int, orientation: int = 1) -> None:
        self.width, self.height = width, height  # as stored
        self.orientation = orientation
        self.channels = 3
        self.held: Region | None = None

    @staticmethod
    def of(pixels: Pixels) -> PixelSource:
        source = PixelSource(pixels.shape[1], pixels.shape[0])
        source.hold(pixels)
        return source

    @property
    def size(self) -> tuple[int, int]:
        """The width and height after the EXIF orientation is applied."""
        return (self.height, self.width) if self.orientation >= 5 else (self.width, self.height)

    @property
    def whole(self) -> Box:
        return 0, 0, self.width, self.height

    def hold(self, pixels: Pixels) -> None:
        """Take all the pixels as they are stored, so that none has to be made."""
        self.held, self.channels = Region(pixels, self.whole), pixels.shape[2]

    def region(self, box: Box) -> Region | None:
        """Return stored pixels that include `box`, or None if Pillow must decode the file."""
        held = self.held
        if not (held and held.includes(box)):
            self.held = held = self._make(box)
        return held

    def _make(self, box: Box) -> Region | None:
        raise NotImplementedError


class Fill(PixelSource):
    """Pixels of one colour, as `Image.new` makes them."""

    def __init__(self, size: tuple[int, int], colour: tuple[int, ...]) -> None:
        super().__init__(*size)
        self.colour, self.channels = colour, 1 if len(set(colour)) == 1 else 3

    def _make(self, box: Box) -> Region:
        left, top, right, bottom = box
        return Region(filled((right - left, bottom - top), self.colour[: self.channels]), box)


def filled(size: tuple[int, int], colour: tuple[int, ...]) -> Pixels:
    """Return a new array with one channel for each level in `colour`."""
    width, height = size
    pixels = np.empty((height, width * len(colour)), np.uint8)
    pixels[:] = np.frombuffer(bytes(colour) * width, np.uint8)
    return pixels.reshape(height, width, len(colour))


class Encoded(PixelSource):
    """A file of a format that the native engine decodes to RGB. Only its header has been read."""

    has_transparency = False  # `region` ignores it

    def __init__(self, data: Data, width: int, height: int, orientation: int) -> None:
        super().__init__(width, height, orientation)
        self.data = data

    def info(self) -> Info:
        """Return the metadata that Pillow's image has once it is loaded. It decodes no pixels."""
        with opened(self.data) as header:
            return header.info

    def decode(self, box: Box) -> Pixels | None:
        """Decode a box of the image as it is stored. Returns None if Pillow must decode it."""
        raise NotImplementedError

    def _make(self, box: Box) -> Region | None:
        pixels = self.decode(box)
        return None if pixels is None else Region(pixels, box)
