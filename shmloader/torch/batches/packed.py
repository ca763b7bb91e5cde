"""A batch of images as packets, which the device turns into a tensor."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...batch.records import Deferred
from ...hooks.tensors import Table
from ...imaging import packets
from ...imaging.packets import Bytes, Header
from ...imaging.planned import PlannedImage
from ...memory.ring import aligned


@dataclass
class PackedImages:
    """It stands in a batch for a contiguous tensor of images, until the transfer renders it."""

    data: Bytes
    starts: NDArray[np.int64]  # of the packets; they ascend, and are `aligned`
    size: tuple[int, int]  # of each image
    table: Table

    @classmethod
    def of(cls, images: Sequence[PlannedImage], table: Table, span: int) -> PackedImages:
        """Pack images of one size end to end."""
        size, starts, used = images[0].size, [], 0
        lengths = (len(file.data) if (file := packets.jpeg_of(each)) else 0 for each in images)
        rooms = [aligned(packets.room_for(size, 2 * length)) for length in lengths]
        data = np.empty(sum(rooms), np.uint8)  # only the part that is written takes memory
        for image, room in zip(images, rooms, strict=True):
            starts.append(used)
            used += aligned(packets.write(image, data[used : used + room], span))
        return cls(data[:used], np.array(starts, np.int64), size, table)

    def headers(self) -> NDArray[np.int32]:
        """Return a row for each packet, with the fields of `Header`."""
        words = self.starts[:, None] // 4 + np.arange(len(Header._fields))
        return self.data.view(np.int32).take(words)


class PacketRow(Deferred):
    """An image that is to lie in its row as a packet."""

    dtype = np.dtype(np.uint8)

    def __init__(self, image: PlannedImage, room: int, span: int) -> None:
        self.shape, self._image, self._span = (room,), image, span

    def write(self, out: NDArray[Any]) -> None:
        packets.write(self._image, out, self._span)
