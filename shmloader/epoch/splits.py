"""Divides an epoch of shuffle="blocks" among the ranks, so that each reads its own blocks.

The samples are lined up in the order that they are read, and cut into one share for each rank.
If the number of ranks changes, the samples that are left are cut again. So a saved state lists
these splits, and needs no list of samples.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..errors import OptionError


class Split(NamedTuple):
    """From `position` on, the rest of the epoch is divided among `world_size` ranks."""

    position: int
    world_size: int


def part(samples: int, rank: int, world_size: int) -> slice:
    """Return a rank's part of this many samples. The lengths of the parts differ by at most one."""
    return slice(samples * rank // world_size, samples * (rank + 1) // world_size)


def count(samples: int, rank: int, world_size: int) -> int:
    """Return how many samples a rank has had, when all ranks together have had `samples`.

    This holds for any batch size, because only one step of a split can be uneven.
    """
    return len(range(samples)[part(samples, rank, world_size)])


def before(splits: Sequence[Split], position: int) -> tuple[Split, ...]:
    """Return the splits that have delivered samples by `position`."""
    return tuple(split for split in splits if split.position < position)


def continued(splits: Sequence[Split], position: int, world_size: int) -> tuple[Split, ...]:
    """Return the splits of an epoch that goes on from `position` with `world_size` ranks."""
    earlier = before(splits, position)
    if earlier and earlier[-1].world_size == world_size:
        return earlier
    return (*earlier, Split(position, world_size))


def share(turns: NDArray[np.int64], splits: Sequence[Split], rank: int) -> NDArray[np.int64]:
    """Return the places of a rank's samples in the last split, in ascending order.

    `turns` says for each place in the order of a single rank when its sample is read.
    """
    left = np.empty_like(turns)
    left[turns] = np.arange(len(turns))
    for (start, ranks), (stop, _) in itertools.pairwise(splits):
        shares = (left[part(len(left), each, ranks)] for each in range(ranks))
        left = np.concatenate(
            [_after(places, count(stop - start, each, ranks)) for each, places in enumerate(shares)]
        )
    return np.sort(left[part(len(left), rank, splits[-1].world_size)])


def _after(places: NDArray[np.int64], delivered: int) -> NDArray[np.int64]:
    """Remove the `delivered` lowest places, and keep the order of the others."""
    if delivered == len(places):
        return places[:0]
    first = int(np.partition(places, delivered)[delivered])
    return places[places >= first]


def parse(saved: object, position: int, size: int) -> tuple[Split, ...]:
    """Return a state's splits. Raises OptionError unless they can have led to `position`."""
    if isinstance(saved, list | tuple) and all(map(_is_pair, saved)):
        splits = tuple(Split(*map(int, pair)) for pair in saved)
        starts = [*(split.position for split in splits), position]
        if (
            starts[0] == 0
            and all(
                ranks > 0
                and (ranks <= stop - start or start < stop == size)  # the last batch may be padded
                and (stop - start) % ranks in (0, (size - start) % ranks)
                for (start, ranks), stop in zip(splits, starts[1:], strict=True)
            )
        ):
            return splits
    raise OptionError(
        f"The state is damaged: its splits, {saved!r}, do not lead to its position, {position}. "
        "Load the state as state_dict() returned it, or call set_epoch() to start the epoch again."
    )


def _is_pair(value: object) -> bool:
    if not isinstance(value, list | tuple):
        return False
    return len(value) == 2 and all(isinstance(number, int | np.integer) for number in value)
