"""Checks that a JPEG's entry points change no pixel, even if they are damaged or another file's."""

from __future__ import annotations

import random

import numpy as np

from shmloader.imaging.jpeg import EntryPoints, Jpeg
from shmloader.imaging.plan import Box


def _box(file: Jpeg, rng: random.Random) -> Box:
    left, right = sorted(rng.sample(range(file.width + 1), 2))
    top, bottom = sorted(rng.sample(range(file.height + 1), 2))
    return left, top, right, bottom


def _region(data: bytes, box: Box, entry_points: EntryPoints) -> bytes | None:
    if not (file := Jpeg.recognise(np.frombuffer(data, np.uint8).copy().data, False)):
        return None
    file.entry_points = entry_points
    return None if (pixels := file.decode(box)) is None else pixels.tobytes()


def _changed(data: bytes, rng: random.Random) -> bytes:
    at = rng.randrange(len(data))
    return data[:at] + rng.randbytes(1) + data[at + rng.choice([0, 1, 1, 1, 9]) :]


def check_entry_points(data: bytes, rng: random.Random) -> None:
    if not (file := Jpeg.recognise(data, False)):
        return
    records: list[bytes] = []
    uses = [(data, EntryPoints(store=records.append))]
    for given, entry_points in uses:
        box = _box(file, rng)
        expected = _region(given, box, EntryPoints())
        assert _region(given, box, entry_points) == expected, "entry points changed a region"
        if records:
            record = records.pop()
            uses += [(data, EntryPoints(record))] * 3
            uses += [(data, EntryPoints(_changed(record, rng)))]
            uses += [(_changed(data, rng), EntryPoints(record))]
