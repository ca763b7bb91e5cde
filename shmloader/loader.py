"""DataLoader: the loader with workers. Its methods are in `epoch/base_loader.py`."""

from __future__ import annotations

import os
from multiprocessing.context import BaseContext
from typing import Any

from numpy.typing import ArrayLike

from .datasets.readers import PathOf
from .datasets.source import SplitSource, source_for
from .epoch.base_loader import BaseLoader, refuses_torch_arguments
from .errors import OptionError, warn
from .options import Options
from .rng.reseeding import warn_if_threads_share_reseeding

_SLOW_START = 1.0  # seconds


class DataLoader(BaseLoader):
    """Loads batches in worker processes or threads, and yields them as NumPy arrays.

    Reader threads fetch the files, and decoders write each sample into shared memory. A batch is a
    view of that memory, and stays valid for as long as you refer to it.

    Args:
        dataset: An ImageFolder, an ImageList, or any object with `__len__` and either
            `__getitem__(i)` or both `read(i)` and `decode(i, data)`.
        batch_size: The number of samples in a batch.
        shuffle: True shuffles each epoch. "blocks" shuffles in a way that suits a hard disk.
        drop_last: Whether to leave out a last batch that is not full.
        seed: With the epoch, it decides the order and the augmentation.
        weights: One number for each sample, or "balanced" to make all classes equally likely.
            Samples are then drawn at random, with replacement, in proportion to their weights.
        num_samples: How many samples `weights` draws in an epoch, on all ranks together. None
            draws as many as the dataset has.
        with_indices: Whether to yield `(indices, batch)`, with the dataset index of each row.
        pad_last: Whether to fill every short batch up to `batch_size`. A padding row holds zeros
            and empty strings, and has the index -1.
        n_readers: The number of reads under way at once. None adapts it to the storage.
        n_decoders: The number of decoders. None starts one for each CPU.
        read_slots: How many files can wait in memory for a decoder. None fits it to the files.
        batch_slots: How many batches the shared memory holds. None fits it to the decoders.
        persistent_workers: Whether to keep the workers between epochs, until `close()`.
        multiprocessing_context: "spawn", "forkserver", "fork" or a context. None picks the quicker.
        on_error: What a failed sample does: "raise", "skip" or "replace".
        max_errors: The share (a float) or number (an int) of an epoch's samples that may be
            skipped or replaced. One more raises SampleError.
        sample_timeout: The seconds that one read or decode may take before its sample fails.
        rank: This process's number in distributed training, from 0.
        world_size: The number of ranks that share each epoch.
        cache: Memory for work that later epochs need not repeat, such as "8GB".
        cache_dir: A folder on a local disk that holds the cache instead. All ranks and later runs
            share it. With no `cache`, it takes up to half of the free space.
        path_of: A function from an index to that sample's file. It lets the readers prefetch the
            files of a `__getitem__` dataset.
        backend: "process" or "thread".
        native: Whether the native engine speeds up the Pillow and torchvision calls in your code.

    Raises:
        OptionError: An argument is invalid, or the batches do not fit in memory.
        DatasetError: `dataset` is no dataset, or cannot be sent to the workers.
        SampleError: While iterating, a sample did not load. The iterator can go on.
        WorkerError: While iterating, the workers broke.

    Example:
        >>> from shmloader import DataLoader, ImageFolder, transforms as T
        >>> steps = T.Compose([T.RandomResizedCrop(224), T.ToTensor()])
        >>> loader = DataLoader(ImageFolder("data/train", steps), batch_size=4, shuffle=True)
        >>> images, labels = next(iter(loader))
        >>> images.shape
        (4, 3, 224, 224)
    """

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
        n_readers: int | None = None,
        n_decoders: int | None = None,
        read_slots: int | None = None,
        batch_slots: int | None = None,
        persistent_workers: bool = False,
        multiprocessing_context: str | BaseContext | None = None,
        on_error: str = "raise",
        max_errors: float = 0.05,
        sample_timeout: float | None = None,
        rank: int = 0,
        world_size: int = 1,
        cache: int | str | None = None,
        cache_dir: str | os.PathLike[str] | None = None,
        path_of: PathOf | None = None,
        backend: str = "process",
        native: bool = True,
    ) -> None:
        options = Options.among(locals())
        super().__init__(dataset, options, path_of, weights)
        source = source_for(dataset, path_of)
        if options.cache and not options.native and not isinstance(source, SplitSource):
            raise OptionError(
                "cache= keeps what a __getitem__ decodes, but native=False leaves that code as it "
                "is. Remove one of the two."
            )
        if options.in_threads and source.traits.runs_user_code:
            warn_if_threads_share_reseeding(dataset)
        self._warn_of_slow_start = not persistent_workers

    def _on_startup(self, seconds: float) -> None:
        if self._warn_of_slow_start and seconds > _SLOW_START:
            self._warn_of_slow_start = False
            warn(
                f"Starting the workers took {seconds:.1f} s, and every epoch will pay that. "
                "Pass persistent_workers=True to pay it once."
            )
