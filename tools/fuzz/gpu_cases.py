"""Sends damaged JPEGs through the GPU's kernels, interpreted, and checks each address."""

from __future__ import annotations

import random
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import numpy as np
import torch
from PIL import Image
from triton.runtime import interpreter

from shmloader.hooks.tensors import Table
from shmloader.imaging import engines, packets
from shmloader.imaging.plan import INTERLEAVED
from shmloader.torch.batches.packed import PackedImages
from shmloader.torch.gpu import launch

from .mutations import damaged_jpeg
from .packet_cases import planned

_IMAGES, _LARGEST_FILE = 150, 3000  # in a batch; its longest scan decides the interpreter's time


@contextmanager
def checked_addresses() -> Iterator[None]:
    """Within this block, a kernel fails if it reads or writes outside the tensors it was given."""
    spans: list[tuple[int, int]] = []
    executor, builder = interpreter.GridExecutor, interpreter.InterpreterBuilder
    call, load, store = executor.__call__, builder.create_masked_load, builder.create_masked_store

    def check(pointers: Any, mask: Any) -> None:
        used = pointers.data[np.broadcast_to(mask.data, pointers.data.shape).astype(bool)]
        if used.size:
            low, high = int(used.min()), int(used.max())
            high += pointers.get_element_ty().primitive_bitwidth // 8
            assert any(a <= low and high <= b for a, b in spans), "an address is out of bounds"

    def checked_call(self: Any, *arguments: Any, **keywords: Any) -> Any:
        tensors = filter(torch.is_tensor, arguments)
        spans[:] = [(each.data_ptr(), each.data_ptr() + each.nbytes) for each in tensors]
        return call(self, *arguments, **keywords)

    def checked_load(self: Any, pointers: Any, mask: Any, *others: Any) -> Any:
        check(pointers, mask)
        return load(self, pointers, mask, *others)

    def checked_store(self: Any, pointers: Any, value: Any, mask: Any, *others: Any) -> Any:
        check(pointers, mask)
        return store(self, pointers, value, mask, *others)

    # The interpreter computes each sum twice to find overflows, but reports none.
    quicker = interpreter.InterpreterOptions(sanitize_overflow=False)
    with (
        mock.patch.object(executor, "__call__", checked_call),
        mock.patch.multiple(
            builder, create_masked_load=checked_load, create_masked_store=checked_store
        ),
        mock.patch.object(interpreter.interpreter_builder, "options", quicker),
    ):
        yield


def run_batch(number: int, count: int = _IMAGES) -> tuple[int, int]:
    """Return how many images the kernels have decoded, and how many they have given up."""
    rng, images = random.Random(number), list[Any]()
    size = rng.randint(1, 20), rng.randint(1, 20)
    while len(images) < count:
        data = damaged_jpeg(rng)
        if len(data) <= _LARGEST_FILE and engines.jpeg.cannot_fail(data):
            images += filter(None, [planned(data, size, rng)])
    batch = PackedImages.of(images, Table.of(INTERLEAVED), launch.SPAN)
    headers, out = batch.headers(), torch.zeros((count, size[1], size[0], 3), dtype=torch.uint8)
    with checked_addresses():
        failed = launch.decode(torch.from_numpy(batch.data), headers, batch.starts, out)
    decoded = set(np.flatnonzero(packets.Header._make(headers.T).is_jpeg).tolist()) - set(failed)
    for row in decoded:
        assert np.array_equal(out[row].numpy(), images[row].pixels()), f"image {row} differs"
    return len(decoded), len(failed)


def main() -> None:
    assert launch.IS_INTERPRETED
    Image.MAX_IMAGE_PIXELS = 100_000
    warnings.simplefilter("ignore")
    first, count = map(int, sys.argv[1:])
    decoded, failed = map(sum, zip(*map(run_batch, range(first, first + count)), strict=True))
    print(f"GPU kernels: {decoded} decoded exactly, {failed} left to the CPU")


if __name__ == "__main__":
    main()
