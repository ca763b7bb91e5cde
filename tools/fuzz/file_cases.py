"""Compares the native reading of many files with reading each of them in Python."""

from __future__ import annotations

import random
import tempfile
from array import array
from pathlib import Path

from shmloader.storage import files


def check_read_many(rng: random.Random) -> int:
    """Read random files into buffers of about their size, and return how many were read."""
    limit, expected = rng.choice([6, 1 << 70]), list[bytes]()
    contents = [rng.randbytes(rng.randint(0, 7)) for _ in range(rng.randint(0, 5))]
    buffers = [memoryview(bytearray(rng.choice([len(data), 6, 9]))) for data in contents]
    with tempfile.TemporaryDirectory() as folder:
        paths = [f"{folder}/{number} \u00e9" for number in range(len(contents))]
        for number, data in enumerate(contents):
            if is_bad := rng.random() < 0.15:
                paths[number] = rng.choice([paths[number], folder, "", "a\0b", "\ud800"])
            else:
                Path(paths[number]).write_bytes(data)
            fits = len(data) <= min(limit, len(buffers[number]))
            if len(expected) == number and fits and not is_bad:
                expected.append(data)
        lengths = array("q", [-1] * len(paths))
        done = files.read_many_into(paths, buffers, limit, lengths)
    assert [bytes(buffers[n][: lengths[n]]) for n in range(done)] == expected, "a file differs"
    assert set(lengths[done:]) <= {-1}, "a file that was not read has a length"
    return done
