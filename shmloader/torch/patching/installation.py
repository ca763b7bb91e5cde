"""`install` and `uninstall`.

Only a loader's iterator is replaced. Its class and attributes stay as they are, so frameworks copy,
save and resume it as they would without us.
"""

from __future__ import annotations

import functools
from typing import Any

from torch.utils import data

from ... import environment
from ...datasets.readers import PathOf
from ...errors import OptionError
from ...hooks import registry
from ...hooks.patches import Function, Patch, is_from
from ...options import flag
from .. import internals
from ..arguments import Extras, added_options
from ..internals import IteratorState, MultiProcessingIterator, NeedsPyTorch, SingleProcessIterator
from ..loader import DataLoader
from ..runner import TorchRunner
from .fallback import FetcherPatches, Hooking, timed_next
from .records import record_of
from .report import is_wanted


class InstalledIterator(MultiProcessingIterator):
    """Owns the workers, as PyTorch's iterator does. So they live exactly as long as PyTorch's.

    It must not refer to the loader, which refers to it if the workers are persistent.
    """

    def __init__(self, loader: Any, runner: TorchRunner) -> None:
        self._runner = runner
        self.start_epoch(loader)

    def __next__(self) -> Any:
        return next(self._batches)

    def __len__(self) -> int:
        return len(self._batches)

    def start_epoch(self, loader: Any) -> None:
        self._batches = self._runner.start(loader)
        record_of(loader).note_epoch(self._runner.epochs.counters)

    def state(self) -> IteratorState:
        return self._batches.state()

    def stop_workers(self) -> None:
        self._batches.stop_workers()


_OPTION_NAMES = added_options(DataLoader)

# The options that may not fit a loader. Beside `cache_dir`, `cache` is a size on disk.
_LIMITED: list[tuple[str, ...]] = [("cache", "cache_dir"), ("on_error",), ("device", "render")]

_options: dict[str, Any] = {}  # empty unless installed
_extras: Extras | None = None  # the same, once checked
_patches: list[Patch | FetcherPatches] = []


def install(*, report: bool = False, **options: Any) -> None:
    """Run every PyTorch `DataLoader` on shmloader's pipeline, from its next `iter()` on.

    This covers subclasses, loaders that exist already, and the Python processes that this one
    starts afterwards. A second call replaces the options of the first.

    Args:
        report: True measures each loader, for `shmloader.torch.report()`. That text is also printed
            to standard error when the process ends.
        options: The options that `shmloader.torch.DataLoader` adds to PyTorch's. Here `exact` is
            True by default, so the batches are PyTorch's, bit for bit. If an option does not apply
            to one loader, that loader runs without it, with a warning.

    Raises:
        OptionError: An option is unknown or invalid.

    Example:
        >>> import shmloader.torch, torch
        >>> shmloader.torch.install()
        >>> list(torch.utils.data.DataLoader([1, 2, 3], batch_size=2, num_workers=1))
        [tensor([1, 2]), tensor([3])]
        >>> shmloader.torch.uninstall()
    """
    global _options, _extras
    if unknown := sorted(options.keys() - _OPTION_NAMES):
        known = ", ".join([*_OPTION_NAMES, "report"])
        raise OptionError(f"install() has no option {unknown[0]}. It has {known}")
    options = {"exact": True} | options
    extras = Extras.of(**options)
    wanted = {"report": True} if flag("report", report) else {}
    environment.enable(_for_json(options, extras) | wanted)
    if options.get("path_of"):
        options["path_of"] = functools.partial(_path_if_any, options["path_of"])
    _options, _extras = options, extras
    if not _patches:
        _patches.extend(internals.patch_iterator_choice(_serving))
        _patches.extend(at_start := internals.patch_iterator_start(_collate_fn_for))
        _patches.append(fetchers := FetcherPatches.held())
        if not at_start and extras.options.native:  # no iterator can be given a HookedCollate
            fetchers.default = Hooking()
    if is_wanted() and not internals.is_next_patched():
        _patches.extend(internals.patch_next(timed_next))


def uninstall() -> None:
    """Undo `install`. Epochs that have begun, and persistent workers, go on as they are.

    Raises:
        Nothing, even if `install` was never called.

    Example:
        >>> import shmloader.torch
        >>> shmloader.torch.install()
        >>> shmloader.torch.uninstall()
    """
    global _options, _extras
    _options, _extras = {}, None
    environment.disable()
    while _patches:
        _patches.pop().undo()
    registry.remove_traces()


def _for_json(options: dict[str, Any], extras: Extras) -> dict[str, Any]:
    """Return the options for other processes, which cannot be given a function."""
    plain = vars(extras.options) | {"exact": extras.exact, "render": extras.render}
    plain["device"] = None if extras.device is None else str(extras.device)
    return {name: plain[name] for name in options if name in plain}


def _path_if_any(path_of: PathOf, key: Any) -> Any:
    try:
        return path_of(key)
    except Exception:  # the key is from another of the script's datasets
        return None


def _serving(original: Function) -> Function:
    is_stock = is_from(original, "torch")

    def get_iterator(loader: Any) -> Any:
        if not _extras:  # another library has wrapped this hook, so it could not be removed
            return original(loader)
        try:
            if not is_stock:
                raise NeedsPyTorch("another library has changed how loaders make their iterators")
            return _iterator_for(loader, _extras)
        except (NeedsPyTorch, OptionError) as reason:
            record_of(loader).note_pytorch(str(reason).rstrip("."))
        return original(loader)

    return get_iterator


def _iterator_for(loader: Any, extras: Extras) -> Any:
    if isinstance(loader, DataLoader):  # it has tried already, with options of its own
        raise NeedsPyTorch("the drop-in's explain() gives the reason")
    if not extras.changes_batches:
        is_exact = extras.exact or isinstance(loader.dataset, data.IterableDataset)
        # With no workers, our pipeline would add only its cache and its own seeds.
        is_plain = is_exact and not loader.num_workers and not extras.options.has_cache
        is_pipe = isinstance(loader.dataset, data.IterDataPipe | data.MapDataPipe)
        if is_plain and not is_pipe and SingleProcessIterator.fits(loader):
            return SingleProcessIterator(loader)
        if is_exact and loader.num_workers > 1 and not getattr(loader, "in_order", True):
            raise NeedsPyTorch("it has in_order=False")
        if loader.pin_memory and getattr(loader, "pin_memory_device", ""):
            raise NeedsPyTorch("it has a pin_memory_device")
    iterator = InstalledIterator(loader, _runner_for(loader))
    loader.check_worker_number_rationality()  # as PyTorch does for each iterator
    return iterator


def _collate_fn_for(iterator: Any, loader: Any) -> Any:
    """Return the `collate_fn` for PyTorch's iterator, or for a subclass such as torchdata's."""
    if not _extras:
        return loader.collate_fn
    record = record_of(loader)
    if type(iterator) is not SingleProcessIterator:
        record.note_pytorch("it has an iterator of its own")
    is_hooked = _extras.options.native and not isinstance(loader, DataLoader)
    return record.hooked_collate(loader) if is_hooked else loader.collate_fn


def _runner_for(loader: Any) -> TorchRunner:
    """Return a new runner, unless an earlier one holds this loader's cache or CUDA stream."""
    record, extras = record_of(loader), Extras.of(**_applicable_options(loader))
    if record.runner and record.runner.extras == extras:
        return record.runner
    runner = TorchRunner(extras)
    # A persistent iterator lasts for all epochs anyway, and its workers must end with it.
    is_kept = extras.options.has_cache or extras.device is not None
    record.runner = runner if is_kept and not loader.persistent_workers else None
    return runner


def _applicable_options(loader: Any) -> dict[str, Any]:
    general = {name: value for name, value in _options.items() if name not in sum(_LIMITED, ())}
    applicable = dict(general)
    for names in _LIMITED:
        if given := {name: _options[name] for name in names if name in _options}:
            try:
                TorchRunner(Extras.of(**general, **given)).check(loader)
                applicable |= given
            except OptionError as error:
                record_of(loader).warn_once(f"runs without {'= and '.join(given)}=: {error}.")
    return applicable
