"""The arguments of a PyTorch loader, and the options that the drop-in adds to them."""

from __future__ import annotations

import inspect
import os
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.utils import data

from ..datasets.readers import PathOf, check_path_of
from ..errors import OptionError
from ..options import RENDERERS, Options, flag
from . import internals


def added_options(drop_in: Any) -> list[str]:
    """Return the names of the arguments that the drop-in adds to PyTorch's."""
    theirs = inspect.signature(data.DataLoader.__init__).parameters
    return [name for name in inspect.signature(drop_in.__init__).parameters if name not in theirs]


class Extras(NamedTuple):
    """The options that PyTorch lacks. They are kept apart, as subclasses reuse their names."""

    options: Options
    exact: bool
    device: Any
    path_of: PathOf | None
    render: str = "cpu"

    @classmethod
    def of(
        cls,
        *,
        exact: bool = False,
        device: Any = None,
        render: str = "cpu",
        path_of: PathOf | None = None,
        **others: Any,
    ) -> Extras:
        """Check the drop-in's own keyword arguments. Raises OptionError if one is invalid."""
        check_path_of(path_of)
        options = Options(**others)
        exact = flag("exact", exact)
        device = None if device is None else _checked_device(device)
        return cls(options, exact, device, path_of, _checked_render(render, device, options))

    @property
    def changes_batches(self) -> bool:
        """Whether they ask for something that PyTorch's own iterator cannot do."""
        return self.device is not None or self.options.on_error != "raise"


class Arguments(NamedTuple):
    """A loader's attributes at one moment. It may be the drop-in or any of PyTorch's loaders."""

    dataset: Any
    sampler: Any  # it is used only if there is no `batch_sampler`
    batch_sampler: Any
    extras: Extras
    reported_length: int | None  # of an IterableDataset, once `len(loader)` has been called
    num_workers: int
    collate_fn: Callable[[Any], Any]
    pin_memory: bool
    drop_last: bool
    timeout: float
    worker_init_fn: Callable[[int], None] | None
    multiprocessing_context: Any
    generator: Any
    prefetch_factor: int | None
    persistent_workers: bool
    in_order: bool

    @classmethod
    def of(cls, loader: Any, extras: Extras) -> Arguments:
        """Raises NeedsPyTorch if this torch does not fit."""
        internals.check()
        keys, is_batched, length = internals.keys_of(loader)
        found: dict[str, Any] = {
            "sampler": None if is_batched else keys,
            "batch_sampler": keys if is_batched else None,
            "extras": extras,
            "reported_length": length,
        }
        return cls(**found, **{n: getattr(loader, n) for n in cls._fields if n not in found})

    @property
    def is_stream(self) -> bool:
        return isinstance(self.dataset, data.IterableDataset)

    @property
    def is_exact(self) -> bool:
        """Whether workers are seeded once and take the batches in turn, as PyTorch's do."""
        return self.extras.exact or self.is_stream


def _checked_device(device: Any) -> Any:
    try:
        found = torch.device(device)
    except (RuntimeError, TypeError) as error:
        raise OptionError(f"device={device!r} is no device: {error}") from None
    # Counting does not start CUDA, so a script can still set CUDA_VISIBLE_DEVICES, or fork.
    if found.type == "cuda" and not (torch.cuda.device_count() or torch.cuda.is_available()):
        raise OptionError(f"device={device!r} was asked for, but PyTorch finds no GPU")
    return found


def _checked_render(render: Any, device: Any, options: Options) -> str:
    """Return "cpu" in place of an "auto" that has no choice."""
    if render not in RENDERERS:
        raise OptionError(f'render must be "cpu", "gpu" or "auto", not {render!r}')
    if render != "cpu" and device is None:
        raise OptionError(f'render={render!r} needs a device: pass device="cuda" too')
    is_interpreted = os.environ.get("TRITON_INTERPRET") == "1"
    has_kernels = (
        options.native and device is not None and (device.type == "cuda" or is_interpreted)
    )
    if render == "gpu" and not has_kernels:
        raise OptionError('render="gpu" needs a CUDA device, and native=True')
    return str(render) if has_kernels else "cpu"
