"""Keeps the drop-in through Accelerate, which builds a stock loader from any that it is given."""

from __future__ import annotations

import functools
import inspect
from typing import Any, NoReturn

from torch.utils import data

from ...environment import after_import
from ...errors import ShmLoaderError, warn
from ...hooks.patches import Function, wrap_in_place
from ..arguments import added_options
from ..runner import TorchRunner


@functools.cache
def keep(drop_in: Any) -> None:
    """Patch Accelerate, once it has been imported, so that it keeps this class."""
    after_import("accelerate.data_loader", functools.partial(_patch, drop_in))


def _patch(drop_in: Any, module: Any) -> None:
    for name in ("prepare_data_loader", "skip_first_batches"):
        if function := getattr(module, name, None):
            wrap_in_place(inspect.unwrap(function), functools.partial(_keeping, drop_in))


def _keeping(
    drop_in: Any, rebuild: Function, dataloader: Any, *others: Any, **keywords: Any
) -> Any:
    result: Any = rebuild(dataloader, *others, **keywords)
    if not isinstance(dataloader, drop_in):  # Accelerate's wrappers claim their loader's class
        return result
    built: Any = getattr(result, "base_dataloader", result)
    if type(built) is not data.DataLoader:  # as with use_stateful_dataloader=True
        warn(
            f"Accelerate has replaced the drop-in with a {type(built).__name__}, which has "
            "none of shmloader's options, and gains only under `shmloader run`."
        )
        return result
    built.__class__ = drop_in
    given: Any = getattr(dataloader, "base_dataloader", dataloader)
    vars(built).update({name: getattr(given, name) for name in added_options(drop_in)})
    built._torch_runner = TorchRunner(given._torch_runner.extras)
    built._torch_runner.check(built)
    if type(result).__name__ == "DataLoaderDispatcher":
        result.state_dict = _refuse_state
    elif built is not result:
        result.dl_state_dict = built.state_dict()  # Accelerate renews this for each batch
    return result


def _refuse_state() -> NoReturn:
    raise ShmLoaderError(
        "This loader has no state, because Accelerate dispatches its batches from one rank. "
        "Resume with Accelerate's skip_first_batches."
    )
