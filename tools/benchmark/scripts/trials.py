"""The process of one workload. It prepares the dataset once, and forks a child for each trial.

Only the children that use shmloader import it, so PyTorch's trials have none of it.
"""

from __future__ import annotations

import itertools
import json
import multiprocessing
import os
import random
import sys
import time
from collections.abc import Callable, Sized
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils import _pytree, data

from .. import memory
from ..peers import CPUS
from ..trial import tree_cpu_seconds
from . import DROP_IN, PYTORCH, RUN, user_code, workloads

_WARM_UP_BATCHES = 2 * CPUS
_FILLING_EPOCHS = 2  # a worker's first batch is not cached if that batch imports cv2
_CHECKED_SAMPLES = 96


def make_loader(kind: str, dataset: Any, cache: str | None = None, **options: Any) -> Any:
    options = {"num_workers": CPUS} | options
    options["persistent_workers"] = options["num_workers"] > 0
    if kind == PYTORCH:
        return data.DataLoader(dataset, **options)
    import shmloader.torch

    if kind == RUN:  # this lasts until the trial's process ends
        shmloader.torch.install(cache=cache)
        return data.DataLoader(dataset, **options)
    return shmloader.torch.DataLoader(dataset, cache=cache, **options)


def seed_generators(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)


def measure(
    kind: str, script: workloads.Script, files: int, seconds: float, cache: str | None
) -> dict[str, Any]:
    """Warm up, and then time whole epochs until `seconds` have passed."""
    dataset, options = script
    loader = make_loader(kind, dataset, cache, **options)
    if cache and kind != PYTORCH:
        for _ in range(_FILLING_EPOCHS):
            sum(map(batch_length, loader))
    peak, with_unmapped = warm_up(loader)
    result = time_epochs(loader, len(dataset) if isinstance(dataset, Sized) else files, seconds)
    peak = max(peak, tree_pss())
    result |= {
        "peak_pss_mb": peak,
        "peak_memory_mb": max(peak, with_unmapped),
        "native_share": None,
    }
    if kind == DROP_IN:
        stats = loader.stats()
        result |= {"native_share": stats.native_share, "full_decodes": stats.full_decodes}
        result |= {"cached_share": stats.cache_hits / stats.images}
        loader.close()
    return result


def time_epochs(loader: Any, images: int, seconds: float) -> dict[str, Any]:
    """Time whole epochs, each of this many images, until `seconds` have passed."""
    epochs, cpu_before, started = 0, tree_cpu_seconds(), time.perf_counter()
    while not epochs or time.perf_counter() - started < seconds:
        count = sum(map(batch_length, loader))
        assert count == images, f"An epoch had {count} images, and not {images}."
        epochs += 1
    elapsed, cpu = time.perf_counter() - started, tree_cpu_seconds() - cpu_before
    return {
        "epochs": epochs,
        "images_per_second": epochs * images / elapsed,
        "cpu_ms_per_image": 1e3 * cpu / (epochs * images),
    }


def warm_up(loader: Any) -> tuple[float, float]:
    """Take a few batches, and let the workers fill their queues.

    Returns the peak PSS in MB, and the last PSS plus the shared memory that is not mapped.
    """
    batches, readings = iter(loader), []
    for _batch in itertools.islice(batches, _WARM_UP_BATCHES):
        readings.append(tree_pss())
    wait_for_idle_workers()  # or the timed part would pay for batches that it never gets
    readings.append(tree_pss())
    return max(readings), readings[-1] + memory.unmapped(os.getpid())


def wait_for_idle_workers() -> None:
    used = -1.0
    for _ in range(600):
        before, used = used, tree_cpu_seconds() - time.process_time()
        if used - before < 0.025:  # CPU times come in steps of 0.01 s
            return
        time.sleep(0.1)
    raise SystemExit("The workers were still busy a minute after the warm-up.")


def tree_pss() -> float:
    """The PSS in MB that a script would have if it were this process, with no parent.

    The parent is included, because it holds a share of the pages that this process uses. Its
    private dirty pages are not: they are the originals of pages that were copied on write.
    """
    parent = os.getppid()
    return memory.read(parent).pss - memory.total(parent, "Private_Dirty")


def batch_length(batch: Any) -> int:
    if isinstance(batch, dict):
        return len(batch["pixel_values"])
    return len(batch) if hasattr(batch, "shape") else batch_length(batch[0])


class SeededByIndex(user_code.RowDataset):
    """Wraps a dataset so that a sample has the same random augmentation in every loader."""

    def __getitem__(self, index: int) -> Any:
        seed_generators(index)
        if isinstance(self.rows, user_code.OpenCvDataset | user_code.NamedFileDataset):
            self.rows.transform.set_random_seed(index)  # Albumentations has its own generators
        return self.rows[index]


def compare(kind: str, script: workloads.Script, cache: str | None) -> float | None:
    """The largest difference from PyTorch's samples. None for a stream, which has no indices."""
    dataset, given = script
    if isinstance(dataset, data.IterableDataset):
        return None
    options = {name: given[name] for name in given.keys() & {"collate_fn", "num_workers"}}
    options |= {"batch_size": 1, "sampler": range(min(len(dataset), _CHECKED_SAMPLES))}
    seeded = SeededByIndex(dataset)
    expected = list(make_loader(PYTORCH, seeded, **options))  # before anything is installed
    loader = make_loader(kind, seeded, cache, **options)
    if cache:
        list(loader)
    differences = []
    for samples in zip(expected, loader, strict=True):
        for theirs, ours in zip(*map(_pytree.tree_leaves, samples), strict=True):
            if torch.is_tensor(theirs):
                assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype), "Tensors differ."
                differences.append(float((ours.double() - theirs.double()).abs().max()))
            else:
                assert ours == theirs, f"{ours!r} is not {theirs!r}."
    return float(np.max(differences))  # unlike max(), this keeps a NaN


def in_child(result: Path, function: Callable[..., Any], *arguments: Any) -> Any:
    def run() -> None:
        seed_generators(seed)
        result.write_text(json.dumps(function(*arguments)))

    seed = random.getrandbits(32)
    child = multiprocessing.get_context("fork").Process(target=run)
    child.start()
    child.join()
    if child.exitcode:
        raise SystemExit(f"The trial ended with exit code {child.exitcode}.")
    return json.loads(result.read_text())


def main(request: dict[str, Any]) -> None:
    torch.set_num_threads(1)
    seed_generators(0)
    scratch = Path(request["scratch"])
    script = getattr(workloads, request["name"])(Path(request["root"]), scratch)
    results: dict[str, list[Any]] = {}
    cache = request["cache"]
    for kind in request["order"]:
        call: tuple[Any, ...] = measure, kind, script, request["files"], request["seconds"], cache
        if request["check"]:
            call = compare, kind, script, cache
        results.setdefault(kind, []).append(in_child(scratch / "trial.json", *call))
    (scratch / "results.json").write_text(json.dumps(results))


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
