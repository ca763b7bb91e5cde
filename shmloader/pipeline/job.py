"""What the workers are given when they start."""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from .. import interrupts, system
from ..batch.formats import BatchFormat, RowFormat
from ..cache.store import Cache
from ..datasets.source import SampleSource, SplitSource
from ..errors import WorkerError
from ..memory.ring import Ring
from ..options import Options
from ..rng.seeds import WeightedChoice, substitutes
from . import sizing
from .ipc.messages import BatchRing, ReadRing
from .reports import Substitutes


class ProcessResources:
    """The ring mappings and threads that the workers within one process share."""

    def __init__(self) -> None:
        self._rings: dict[type, Ring] = {}
        self._threads: list[threading.Thread] = []

    def __reduce__(self) -> tuple[Any, ...]:
        return ProcessResources, ()

    def map(self, message: ReadRing | BatchRing) -> Ring:
        """Map a ring and close its descriptor. Threads share one mapping, to save page faults."""
        key = type(message)
        try:
            return self._rings.get(key) or self._rings.setdefault(
                key, Ring(message.fd, message.slots, message.slot_bytes)
            )
        finally:
            os.close(message.fd)

    def forget_rings(self) -> None:
        if not any(thread.is_alive() for thread in self._threads):  # it could cache the zeros
            for ring in self._rings.values():
                ring.block.release()
        self._rings = {}

    def start_thread(self, role: str, work: Callable[[], None], option: str) -> threading.Thread:
        thread = threading.Thread(None, work, f"shmloader-{role}", daemon=True)
        try:
            thread.start()
        except RuntimeError as error:
            raise WorkerError(f"Cannot start a {role} thread ({error}). Lower {option}.") from None
        self._threads.append(thread)
        return thread

    @property
    def owns_this_thread(self) -> bool:
        return threading.current_thread() in self._threads

    def join_others(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        for thread in self._threads:  # which may still grow
            if thread is not threading.current_thread():
                thread.join(max(0.0, deadline - time.monotonic()))


class Launch(NamedTuple):
    """Says that the consumer is to start the decoders, as PyTorch starts its workers."""

    context: Any  # of multiprocessing
    waits_at_exit: bool  # whether decoders that still run at exit get time to finish

    @property
    def method(self) -> str:
        return str(self.context.get_start_method())


@dataclass(frozen=True)
class Job:
    """The work of one pipeline. Every worker has it, through a fork, a pickle or a reference."""

    source: SampleSource
    batch_format: BatchFormat  # it has a layout already if these workers take over mid-epoch
    options: Options
    cache: Cache | None
    weights: WeightedChoice | None  # for substitutes; with None, all are equally likely
    size: int  # of the dataset
    # The inline pipeline has no workers, and leaves these as they are.
    n_readers: int = 0  # at the start
    n_decoders: int = 0  # at the start
    most_decoders: int = 0
    cpus: frozenset[int] = frozenset()  # the workers move to these, if there are any
    adopts_decoders: bool = False  # whether the consumer starts them
    stops_at_ctrl_c: bool = False  # whether SIGINT raises KeyboardInterrupt in the consumer
    resources: ProcessResources = field(default_factory=ProcessResources)

    @property
    def samples(self) -> int:
        """The number of samples in an epoch, on all ranks together."""
        return self.options.num_samples or self.size

    def substitutes(self, epoch: int, places: Sequence[int], spares: Sequence[int]) -> Substitutes:
        """Return what may replace the failed samples of one batch. See `BatchRequest`."""
        options, among = self.options, spares or self.weights or self.size
        if options.on_error != "replace" or self.source.traits.loads_batches:
            return lambda row, failed: iter(())
        return lambda row, failed: substitutes(options.seed, epoch, places[row], failed, among)

    def for_feeder(self) -> Job:
        """Return the job without the user's code that only the decoders run."""
        source = self.source.for_feeder()
        return replace(self, source=source, batch_format=RowFormat(self.batch_format.rows))

    @classmethod
    def of(
        cls,
        source: SampleSource,
        batch_format: BatchFormat,
        options: Options,
        cache: Cache | None,
        launch: Launch | None,
        weights: WeightedChoice | None = None,
    ) -> Job:
        """Return the job for a pipeline with workers."""
        size = source.size
        samples = options.num_samples or size
        decoders = sizing.decoders(options, system.cpu_share(), -(-samples // options.world_size))
        in_pieces = options.shuffle == "blocks" and source.storage == "archives"
        readers = sizing.readers(options, decoders, in_pieces=in_pieces) if source.reader else 0
        # More decoders help only if `__getitem__` waits for storage.
        is_fixed = isinstance(source, SplitSource) or options.n_decoders
        most = decoders if is_fixed else sizing.most_decoders(decoders, samples)
        return cls(
            source=source,
            batch_format=batch_format,
            options=options,
            cache=cache,
            weights=weights,
            size=size,
            n_readers=readers,
            n_decoders=decoders,
            most_decoders=most,
            cpus=system.cpus_before_openmp(),
            adopts_decoders=launch is not None,
            stops_at_ctrl_c=interrupts.raises_at_ctrl_c(),
        )
