"""Checks that a native run loads a file as the Python steps do, or leaves it to them."""

from __future__ import annotations

import random

import numpy as np

from shmloader import ImageError, decode_image
from shmloader import transforms as T
from shmloader.imaging import runs
from shmloader.imaging.jpeg import EntryPoints
from shmloader.pipeline.ipc.status_table import WorkerStatusTable
from shmloader.transforms.compose import program_of


def check_run(data: bytes, steps: T.Compose, seed: int) -> None:
    file = np.frombuffer(data, np.uint8).copy().data  # it ends where the file does
    program = program_of(steps)
    assert program
    random.seed(seed)
    try:
        expected = decode_image(file, steps)
    except ImageError:
        expected = None
    rows = np.zeros((1, 8, 8, 3), np.uint8) if expected is None else np.zeros_like(expected[None])
    if size := runs.size_of(program, rows):
        status = WorkerStatusTable(1).entry(0)
        if any(runs.load([(file, seed, 0, rows[0], EntryPoints())], program, size, status, True)):
            assert expected is not None, "a run loaded a file that fails"
            assert rows.tobytes() == expected.tobytes(), "a run's sample differs"
