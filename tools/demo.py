"""Runs train.py with both loaders and compares them: python -m tools.demo [DATA]"""

from __future__ import annotations

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from shmloader import ImageFolder, ShmLoaderError

from .synthetic import make_folder

REPO = Path(__file__).parent.parent
RUNS = {
    "sequential, Pillow": ["--loader", "sequential", "--engine", "pillow"],
    "shmloader": ["--loader", "shm"],
}


def workload(data: Path) -> list[str]:
    """Options that make the slower run last some seconds, whatever the folder's size."""
    dataset = ImageFolder(data)
    png = dataset.samples[0][0].lower().endswith(".png")
    recipe, batch_size, images = ("ffhq", 32, 300) if png else ("imagenet", 64, 3000)
    epochs = max(1, round(images / len(dataset)))
    return f"--recipe {recipe} --batch-size {batch_size} --limit {images} --epochs {epochs}".split()


def run_train(data: Path, options: list[str]) -> Any:
    print("\n$ python train.py DATA", *options, flush=True)
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder) / "report.json"
        command = [sys.executable, str(REPO / "train.py"), *options, "--json", str(report)]
        if status := subprocess.run([*command, "--", str(data)]).returncode:
            sys.exit(status)
        return json.loads(report.read_text())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="?", type=Path, help="default: a synthetic dataset")
    given = parser.parse_args().data
    data = given or make_folder(REPO / "data" / "synthetic", 300, (500, 375), ".jpg")
    try:
        options = workload(data)
    except ShmLoaderError as error:
        sys.exit(f"demo: {error}")
    reports = {name: run_train(data, [*loader, *options]) for name, loader in RUNS.items()}
    baseline = next(iter(reports.values()))["images_per_second"]
    print(f"\nOn {given or 'synthetic images'}, start-up included:")
    for name, report in reports.items():
        speed = report["images_per_second"]
        print(
            f"  {name:<20}{report['seconds']:7.2f} s{speed:9.0f} images/s{speed / baseline:7.1f}x"
        )


if __name__ == "__main__":
    main()
