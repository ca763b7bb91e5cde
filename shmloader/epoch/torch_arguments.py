"""Tells a user who passes one of PyTorch's arguments to a core loader what to use instead."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import ParamSpec

from ..errors import ArgumentError

_Arguments = ParamSpec("_Arguments")

_ADVICE = {
    "num_workers": (
        "DataLoader starts one decoder for each CPU, and n_decoders= sets another number. "
        "SequentialLoader has no workers."
    ),
    "sampler": (
        "Use shuffle= for a random order, weights= and num_samples= for a weighted one, rank= and "
        "world_size= for distributed training, and dataset.subset() for a part of the images."
    ),
    "batch_sampler": "batch_size=, shuffle=, drop_last= and weights= decide the batches.",
    "collate_fn": "Arrays and numbers are stacked, and other objects are put in lists.",
    "pin_memory": "Batches are NumPy arrays in shared memory, which is not pinned.",
    "pin_memory_device": "Batches are NumPy arrays in shared memory, which is not pinned.",
    "prefetch_factor": "DataLoader's batch_slots= sets how many batches are loaded ahead.",
    "worker_init_fn": "Each sample is seeded from seed=, so workers need no seeding.",
    "generator": "seed= decides the order and the augmentation.",
    "timeout": "DataLoader's sample_timeout= limits the seconds that one sample may take.",
    "in_order": "Batches always arrive in order.",
}


def refuses_torch_arguments(init: Callable[_Arguments, None]) -> Callable[_Arguments, None]:
    """Decorate an `__init__`. Its signature, as `help()` shows it, stays the same."""

    @functools.wraps(init)
    def checked(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> None:
        if given := [name for name in kwargs if name in _ADVICE]:
            lines = (
                f"{name}= is an argument of PyTorch's loader, not of this one. {_ADVICE[name]}\n"
                for name in given
            )
            raise ArgumentError(
                f"{''.join(lines)}To keep PyTorch's arguments, use shmloader.torch.DataLoader."
            )
        init(*args, **kwargs)

    return checked
