"""`install` and `uninstall`.

Only a loader's iterator is replaced. Its class and attributes stay as they are, so frameworks copy,
save and resume it as they would without us.
"""

from __future__ import annotations

import functools
import inspect
from typing import Any

import torch
from torch.utils import data
from torch.utils.data.dataloader import _BaseDataLoaderIter

from ... import startup
from ...datasets.source import PathOf
from ...errors import OptionError
from ...imaging.lazy.patches import Function, Patch
from ..arguments import Extras
from ..loader import DataLoader
from ..runner import NeedsPyTorch, TorchRunner
from .iterator import InstalledIterator
from .records import record_of

# The keyword arguments that the drop-in adds to PyTorch's.
OPTION_NAMES = [
    name
    for name in inspect.signature(DataLoader.__init__).parameters
    if name not in inspect.signature(data.DataLoader.__init__).parameters
]

# The options that may not fit a loader. Beside `cache_dir`, `cache` is a size on disk.
_LIMITED: list[tuple[str, ...]] = [("cache", "cache_dir"), ("on_error",), ("device",)]

_options: dict[str, Any] = {}  # empty unless installed
_patches: list[Patch] = []


def install(**options: Any) -> None:
    """Run every PyTorch `DataLoader` on shmloader's pipeline, from its next `iter()` on.

    This covers subclasses, loaders that exist already, and the Python processes that this one
    starts afterwards. A second call replaces the options of the first.

    Args:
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
    global _options
    if unknown := sorted(options.keys() - OPTION_NAMES):
        raise OptionError(f"install() has no option {unknown[0]}. It has {', '.join(OPTION_NAMES)}")
    options = {"exact": True} | options
    startup.enable(_for_json(options, Extras.of(**options)))
    if options.get("path_of"):
        options["path_of"] = functools.partial(_path_if_any, options["path_of"])
    _options = options
    if not _patches:
        _patches.append(Patch(data.DataLoader, "_get_iterator", _serving))
        _patches.append(Patch(_BaseDataLoaderIter, "__init__", _warning_of_own_iterator))


def uninstall() -> None:
    """Undo `install`. Epochs that have begun, and persistent workers, go on as they are.

    Raises:
        Nothing, even if `install` was never called.

    Example:
        >>> import shmloader.torch
        >>> shmloader.torch.install()
        >>> shmloader.torch.uninstall()
    """
    global _options
    _options = {}
    startup.disable()
    while _patches:
        _patches.pop().undo()


def _for_json(options: dict[str, Any], extras: Extras) -> dict[str, Any]:
    """Return the options for other processes, which cannot be given a function."""
    plain = vars(extras.options) | {"exact": extras.exact}
    plain["device"] = None if extras.device is None else str(extras.device)
    return {name: plain[name] for name in options if name in plain}


def _path_if_any(path_of: PathOf, key: Any) -> Any:
    try:
        return path_of(key)
    except Exception:  # the key is from another of the script's datasets
        return None


def _serving(original: Function) -> Function:
    def get_iterator(loader: Any) -> Any:
        if not _options:  # another library has wrapped this hook, so it could not be removed
            return original(loader)
        if isinstance(loader, DataLoader):  # it has tried already, with options of its own
            record_of(loader).note_pytorch("the drop-in's explain() gives the reason")
            return original(loader)
        try:
            return InstalledIterator(loader, _runner_for(loader))
        except (NeedsPyTorch, OptionError) as reason:
            record_of(loader).note_pytorch(str(reason).rstrip("."))
        return original(loader)

    return get_iterator


def _warning_of_own_iterator(original: Function) -> Function:
    """A loader such as torchdata's StatefulDataLoader never calls PyTorch's `_get_iterator`."""

    def init(iterator: Any, loader: Any, *arguments: Any, **keywords: Any) -> None:
        if _options:
            record_of(loader).note_pytorch("it has an iterator of its own")
        original(iterator, loader, *arguments, **keywords)

    return init


def _runner_for(loader: Any) -> TorchRunner:
    """Return a new runner, unless an earlier one holds this loader's cache or CUDA stream."""
    if not hasattr(torch, "accelerator"):  # by version, previews of 2.6 would be refused too
        raise NeedsPyTorch(f"shmloader needs torch 2.6 or later, and this is {torch.__version__}")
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
