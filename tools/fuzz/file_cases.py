"""Compares the native reading of many files with reading each of them in Python."""

from __future__ import annotations

import random
import tempfile
from array import array
from pathlib import Path

from shmloader.datasets.index import PathTable
from shmloader.storage import files


def check_read_many(rng: random.Random) -> int:
    """Read random files into a buffer of about their size, and return how many were read."""
    limit, expected = rng.choice([6, 1 << 70]), list[bytes]()
    contents = [rng.randbytes(rng.randint(0, 7)) for _ in range(rng.randint(0, 5))]
    count, room = len(contents), rng.choice([len(b"".join(contents)), 9, 40])
    indices, paths = rng.sample(range(count), count), [""] * count
    with tempfile.TemporaryDirectory() as folder:
        for number, (index, data) in enumerate(zip(indices, contents, strict=True)):
            paths[index] = path = rng.choice(["", f"{folder}/"]) + f"{number} \u00e9"
            Path(folder, path).write_bytes(data)
            if is_bad := rng.random() < 0.1:
                too_long = "./" * 3000 + path
                paths[index] = rng.choice([path + "x", path + "\0", folder, "", too_long])
            elif is_bad := rng.random() < 0.05:
                indices[number] = rng.choice([-1, count, 1 << 62])
            fits = len(data) <= min(limit, room - len(b"".join(expected)))
            if len(expected) == number and fits and not is_bad:
                expected.append(data)
        buffer, lengths = memoryview(bytearray(room)), array("q", [-1] * count)
        table = PathTable(paths).buffers()
        done = files.read_many_into(folder, table, indices, buffer, limit, lengths)
    assert bytes(buffer).startswith(b"".join(expected)), "a file differs"
    assert list(lengths[:done]) == list(map(len, expected)), "a length differs"
    assert set(lengths[done:]) <= {-1}, "a file that was not read has a length"
    return done
