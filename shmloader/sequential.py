"""SequentialLoader: the loader with no workers. Its methods are in `epoch/base_loader.py`."""

from __future__ import annotations

from typing import Any

from numpy.typing import ArrayLike

from .epoch.base_loader import BaseLoader, refuses_torch_arguments
from .options import Options


class SequentialLoader(BaseLoader):
    """Yields the same batches as DataLoader, but loads each in the calling thread.

    It starts no worker, so a debugger can step through your dataset.

    Args:
        dataset, batch_size, shuffle, drop_last, seed, weights, num_samples, with_indices, pad_last,
        on_error, max_errors, rank, world_size, native:
            These mean the same as in DataLoader.

    Raises:
        OptionError: An argument is invalid.
        DatasetError: `dataset` is no dataset.
        SampleError: While iterating, a sample did not load. The iterator can go on.

    Example:
        >>> from shmloader import SequentialLoader
        >>> [batch.tolist() for batch in SequentialLoader([1, 2, 3], batch_size=2)]
        [[1, 2], [3]]
    """

    _inline = True
    _hidden_options = (
        *("sample_timeout", "n_readers", "n_decoders", "read_slots", "batch_slots"),
        *("persistent_workers", "multiprocessing_context", "cache", "cache_dir", "backend"),
    )

    @refuses_torch_arguments
    def __init__(
        self,
        dataset: Any,
        batch_size: int = 1,
        shuffle: bool | str = False,
        *,
        drop_last: bool = False,
        seed: int = 0,
        weights: ArrayLike | None = None,
        num_samples: int | None = None,
        with_indices: bool = False,
        pad_last: bool = False,
        on_error: str = "raise",
        max_errors: float = 0.05,
        rank: int = 0,
        world_size: int = 1,
        native: bool = True,
    ) -> None:
        options = Options.among(locals())
        super().__init__(dataset, options, weights=weights)
