"""Runs a PyTorch loader's epochs on the core's loader."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from .. import fallbacks, interrupts, states
from ..datasets.access import Access
from ..epochs import Brief, Epoch
from ..errors import OptionError, SampleError
from ..failures import FailureLog
from ..loader import DataLoader
from ..order import Step
from ..pipeline.cache_owner import CacheOwner
from ..pipeline.messages import Notes
from ..progress import Progress
from ..sequential import SequentialEpoch
from .accesses import BatchAccess, Batches, WorkerSetup
from .bookmark import Sampling
from .extras import Extras
from .feed import Feed
from .route import Route

_BATCHES_PULLED_AHEAD = 16
_NOT_THE_CORES = {"native", "device", "cache"}


class FileError(SampleError, OSError):
    """Scripts catch the OSError that torchvision raises for a bad file."""


class _InThisProcess(SequentialEpoch):
    _course: Feed

    def _load(self, step: Step) -> Any:
        fallbacks.take()
        with self._maker.leaving_generators_alone():
            keys: Any = [self._course.keys_of(step.begin)]
            outcome = self._maker.make(step.epoch, step.start, int(step.indices[0]), keys)
        self.tally.images += 1
        self.tally.pillow_fallbacks += fallbacks.take()
        return outcome


class Engine(DataLoader):
    def __init__(self, extras: Extras) -> None:
        given = extras._asdict()
        super().__init__([], **{name: given[name] for name in given.keys() - _NOT_THE_CORES})
        self._given = dataclasses.replace(self._options, cache=extras.cache)
        self._floats: object = None
        self._cache = CacheOwner(int(self._given.cache or 0))
        self._warn_of_slow_start = False  # it is no slower than the loader that it replaces

    def check(self, route: Route, front: Any) -> None:
        if self._given.cache and not (route.by_row and front.num_workers):
            reason = route.why_not_by_row or "num_workers is 0"
            raise OptionError(f"cache= cannot be used here, since {reason}")

    def feed(self, front: Any, route: Route, sampling: Sampling, keys: Iterator[Any]) -> Feed:
        size, ranks = states.length_of(front.dataset) or 1, _world_size()
        rows = front.batch_sampler.batch_size if route.by_row else None
        # With no workers, a sampler may want to see each step before it gives the next.
        may_peek = bool(front.num_workers) or sampling.is_stock
        return Feed(
            sampling.sampler,
            keys,
            size,
            rows,
            ranks=ranks,
            may_peek=may_peek,
            pickles_keys=bool(front.num_workers),
        )

    def begin(
        self, front: Any, route: Route, feed: Feed, seed: int, progress: Progress
    ) -> tuple[Epoch, Iterator[Any]]:
        """The iterator gives a 1-tuple for each step, or an empty one if all of it was skipped."""
        self.check(route, front)
        if route.floats_on_device != self._floats:  # the workers' part of the transform has changed
            self._persistent.dismiss()
            self._floats = route.floats_on_device
        self._timeout, self._options = front.timeout, self._options_for(front, route, feed, seed)
        if route.by_row:  # no code of the user's runs, so the workers need no WorkerSetup
            epoch = self._begin(Access(route.native or front.dataset), feed, progress)
            return epoch, _Rows(epoch)
        setup = WorkerSetup(front.dataset, front.num_workers, seed, front.worker_init_fn)
        batched, on_error = front.batch_sampler is not None, self._given.on_error
        batches = Batches(
            setup,
            route.native,
            front.collate_fn,
            batched=batched,
            on_error=on_error,
            refill=_world_size() > 1,
        )
        path_of = self._path_of or (route.native._path if route.native else None)
        access = BatchAccess(batches, path_of, batched=batched)
        epoch = self._begin(access, feed, progress)
        failures = FailureLog(self._given, progress.epoch, feed.samples, access.path)
        self._errors = failures.errors
        return epoch, _Outcomes(epoch, failures)

    def _options_for(self, front: Any, route: Route, feed: Feed, seed: int) -> Any:
        context, given = front.multiprocessing_context, self._given
        method = context and context.get_start_method()
        changes = {
            "batch_size": feed.rows,
            "seed": seed,
            "n_decoders": front.num_workers or None,
            "persistent_workers": front.persistent_workers,
            "multiprocessing_context": "spawn" if method == "forkserver" else method,
        }
        if not route.by_row:
            # A loop holds two batches while it asks for the next.
            slots = 2 + max(1, (front.prefetch_factor or 0) * front.num_workers)
            changes |= {
                "batch_slots": given.batch_slots or slots,
                "read_slots": given.read_slots or _BATCHES_PULLED_AHEAD,
                "on_error": "raise",  # for crashes and timeouts; Batches sees to the rest
            }
        return dataclasses.replace(given, **changes)

    def _start(self, brief: Brief) -> Epoch:
        if self._options.n_decoders:
            return super()._start(brief)
        kind = _InThisProcess if brief.access.whole_batches else SequentialEpoch
        return kind(brief)


def _world_size() -> int:
    joined = torch.distributed.is_available() and torch.distributed.is_initialized()
    return int(torch.distributed.get_world_size()) if joined else 1


class _Rows(Iterator[Any]):
    def __init__(self, epoch: Epoch) -> None:
        self._epoch = epoch

    def __next__(self) -> Any:
        try:
            return ([torch.from_numpy(column) for column in next(self._epoch)],)
        except SampleError as error:
            raise FileError(str(error), error.index, error.path) from error.__cause__


class _Outcomes(Iterator[Any]):
    def __init__(self, epoch: Epoch, failures: FailureLog) -> None:
        self._epoch = epoch
        self._failures = failures
        interrupts.Finalizer(self, failures.sum_up, at_exit=True)  # a `break` must not silence them

    def __next__(self) -> Any:
        try:
            outcome = next(self._epoch)
        except StopIteration:
            self._failures.sum_up()
            raise
        self._epoch.tally.images += outcome.loaded - 1
        if isinstance(outcome.error, Exception):
            raise outcome.error
        if outcome.error:
            self._epoch.release()  # a traceback would keep the workers alive
            outcome.error.reraise()
        if outcome.failures:
            indices, failures, replaced = zip(*outcome.failures, strict=True)
            notes = Notes(dict(enumerate(failures)), set(np.flatnonzero(replaced).tolist()), {})
            try:
                self._failures.record(Step(0, 0, 0, np.array(indices)), notes)
            except SampleError:
                self._epoch.release()
                raise
        return (outcome.batch,) if outcome.loaded else ()
