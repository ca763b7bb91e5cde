"""Measures the host's CPU time for an image with each renderer. The device's work is left out."""

from __future__ import annotations

import argparse
import os
import tempfile
from pathlib import Path
from typing import Any

from ..harness import Runs, running_order
from ..jobs import JOBS, SAMPLE_FOLDER, source_of, stage
from ..tables import ratios, spread, table, values

_CPU = "cpu_ms_per_image"


def _leave_out_the_kernels() -> None:
    """The device is "meta", so that no copy runs either."""
    import torch

    from shmloader.torch import rendering
    from shmloader.torch.gpu import launch

    vars(launch).update(
        SPAN=launch.GPU_SPAN, run=lambda data, plans, *_: torch.zeros(len(plans), dtype=torch.int32)
    )
    vars(rendering).update(_differs=lambda *_: False, _converted=lambda levels, *_: levels)


def _measure(dataset: Any, render: str, exact: bool, given: argparse.Namespace) -> dict[str, Any]:
    from shmloader.torch import DataLoader

    from ..scripts.trials import time_epochs

    options: dict[str, Any] = {"device": "meta", "render": render, "exact": exact}
    options |= {"num_workers": 2, "persistent_workers": True}
    loader: Any = DataLoader(dataset, given.batch_size, True, **options)
    with loader:
        sum(1 for _ in loader)
        result = time_epochs(loader, len(dataset), given.seconds)
        return result | {"share": loader.stats().gpu_share}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="a folder of images to use")
    parser.add_argument("--samples", type=Path, default=SAMPLE_FOLDER, help="small real sets")
    parser.add_argument("--limit", type=int, default=2048, help="files in an epoch")
    parser.add_argument("--batch-size", type=int, default=256)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=2, help="the least time for a trial")
    given, _ = parser.parse_known_args()  # `make bench-gpu` passes those of its other part too
    os.environ["TRITON_INTERPRET"] = "1"  # only then may another device than a GPU render
    import torch
    from torchvision.datasets import ImageFolder

    from ..scripts import workloads

    torch.set_num_threads(1)
    _leave_out_the_kernels()
    with tempfile.TemporaryDirectory() as scratch:
        source, root = source_of("jpeg", given.data, given.samples), Path(scratch, "images")
        print(f"{stage(source, JOBS['jpeg'], root, given.limit)}. CPU ms for an image:\n")
        folder, csv = ImageFolder(root, workloads.classic_steps()), workloads.csv(root, root.parent)
        rows = []
        for name, dataset, exact in ("Stock folder", folder, False), ("csv, exact", csv[0], True):
            runs: dict[str, Runs] = {"cpu": [], "gpu": []}
            for render in running_order(list(runs), given.rounds):
                runs[render].append(_measure(dataset, render, exact, given))
            times = (spread(values(each, _CPU), 3) for each in runs.values())
            share = spread(ratios(runs["gpu"], runs["cpu"], _CPU), 2)
            rows.append([name, *times, share, f"{runs['gpu'][0]['share']:.3f}"])
    print(table(["", '`render="cpu"`', '`render="gpu"`', "Ratio", "`gpu_share`"], rows))


if __name__ == "__main__":
    main()
