"""Packs damaged JPEGs for a GPU, and renders the packets on the CPU."""

from __future__ import annotations

import random

import numpy as np

from shmloader import ImageError
from shmloader.imaging import packets
from shmloader.imaging.jpeg import Jpeg
from shmloader.imaging.plan import SUPPORT, Filter, TorchFilter
from shmloader.imaging.planned import PlannedImage

FILTERS: list[Filter] = [*SUPPORT, *TorchFilter]


def planned(data: bytes, size: tuple[int, int], rng: random.Random) -> PlannedImage | None:
    """Return a random plan with a result of this size, or None if the file is no JPEG of ours."""
    if not (file := Jpeg.recognise(data, exif_transpose=False)):
        return None
    image = PlannedImage(file)
    if rng.random() < 0.7:
        width, height = (rng.randint(1, side) for side in file.size)
        left, top = rng.randint(0, file.width - width), rng.randint(0, file.height - height)
        image = image.crop(left, top, width, height)
    image = image.flip(vertical=rng.random() < 0.5) if rng.random() < 0.3 else image
    spare = rng.choice([0, 0, 5])
    image = image.resize(size[0] + spare, size[1] + spare, rng.choice(FILTERS))
    image = image.crop(rng.randint(0, spare), rng.randint(0, spare), *size)
    return image.flip(vertical=rng.random() < 0.5) if rng.random() < 0.5 else image


def check_packet(data: bytes, rng: random.Random) -> None:
    size = rng.randint(1, 30), rng.randint(1, 30)
    if not (image := planned(data, size, rng)):
        return
    least, most = packets.room_for(size, 0), packets.room_for(size, len(data))
    out = np.empty(rng.choice([most, rng.randint(least, least + 4 * len(data))]), np.uint8)
    try:
        length = packets.write(image, out, rng.choice([32, 256, 2048]))
    except ImageError:
        return
    if out[0]:
        assert np.array_equal(packets.pixels_of(out[:length]), image.pixels()), "a packet differs"
