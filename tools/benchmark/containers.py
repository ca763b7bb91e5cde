"""The experiments on WebDataset shards and Parquet files, written by their own libraries."""

from __future__ import annotations

import io
import shutil
import tempfile
import zlib
from collections.abc import Iterator
from importlib.metadata import version
from pathlib import Path
from typing import Any

from PIL import Image

from . import ours, tables
from .harness import run_trial
from .jobs import JOBS, list_images, with_comment
from .setting import Outcome, Setting
from .tables import ratio, spread, values
from .trial import Trial

_FILES = 4  # of each kind, for the job's images
_IN_A_FILE = 1000  # samples, where the number of files grows

Sample = tuple[bytes, int]


def write_shard(path: Path, samples: list[Sample], suffix: str) -> None:
    import webdataset

    with webdataset.TarWriter(str(path)) as writer:
        for number, (image, label) in enumerate(samples):
            writer.write({"__key__": f"{path.stem}-{number:05}", suffix: image, "cls": label})


def write_parquet(path: Path, samples: list[Sample], compression: str | None = None) -> None:
    """With a `compression`, the file is rewritten as older releases of `datasets` wrote it."""
    import datasets
    from pyarrow import parquet

    datasets.disable_progress_bars()
    features = {"image": datasets.Image(), "label": datasets.ClassLabel(num_classes=10)}
    columns = {
        "image": [{"bytes": image, "path": None} for image, _ in samples],
        "label": [label for _, label in samples],
    }
    datasets.Dataset.from_dict(columns, datasets.Features(features)).to_parquet(path)
    if compression:
        rows = parquet.read_table(path)
        parquet.write_table(rows, path, row_group_size=100, compression=compression)


def _parts(trial: Trial) -> Iterator[list[Sample]]:
    files = list(zip(*list_images(trial.root, trial.job), strict=True))
    for number in range(_FILES):
        part = files[len(files) * number // _FILES : len(files) * (number + 1) // _FILES]
        yield [(Path(path).read_bytes(), label) for path, label in part]


def _checksums(trial: Trial) -> list[int]:
    with ours.concurrent(trial.root, trial.job, **trial.options) as loader:
        return [zlib.crc32(images, zlib.crc32(labels)) for images, labels in loader]


def _trials(folder: Trial, scratch: Path) -> dict[str, Trial]:
    for number, part in enumerate(_parts(folder)):
        write_shard(scratch / f"{number}.tar", part, folder.job.suffixes[0][1:])
        write_parquet(scratch / f"new-{number}.parquet", part)
        write_parquet(scratch / f"old-{number}.parquet", part, "snappy")

    def ours_on(pattern: str, kind: str) -> Trial:
        return folder._replace(root=str(scratch / pattern), options=folder.options | {"kind": kind})

    shards, table = ours_on("*.tar", "ImageShards"), ours_on("new-*.parquet", "ImageTable")
    return {
        "ImageFolder": folder,
        "ImageShards": shards,
        "ImageTable": table,
        "ImageTable, snappy": ours_on("old-*.parquet", "ImageTable"),
        "webdataset": shards._replace(
            factory="peers.streaming.shards", options={"files": folder.files}
        ),
        "datasets": table._replace(
            factory="peers.streaming.table", options={"cache_dir": str(scratch / "converted")}
        ),
    }


def containers(setting: Setting) -> Outcome:
    """Shards and Parquet, against a folder and against their libraries' loaders"""
    sections = [", ".join(f"{n} {version(n)}" for n in ("webdataset", "datasets", "pyarrow")) + "."]
    data = {}
    for title, folder in setting.trials.items():
        with tempfile.TemporaryDirectory() as scratch:
            trials, expected = _trials(folder, Path(scratch)), _checksums(folder)
            for name, trial in trials.items():
                if "kind" in trial.options and _checksums(trial) != expected:
                    raise SystemExit(f"The batches of {name} differ from the folder's.")
            data[title] = results = setting.alternate(trials)
        pairs = ("ImageShards", "webdataset"), ("ImageTable", "datasets")
        gains = (f"{a} runs at {ratio(results[a], results[b])}x {b}." for a, b in pairs)
        sections += [f"### {title}", tables.comparison(results, "ImageFolder"), " ".join(gains)]
    return "\n\n".join(sections), data


def many_files(setting: Setting) -> Outcome:
    """The start on 100 and 1,000 files of 1,000 tiny images"""
    Image.new("RGB", (8, 8)).save(buffer := io.BytesIO(), "JPEG")
    samples = [(with_comment(buffer.getvalue(), b"%d" % n), n % 10) for n in range(_IN_A_FILE)]
    job, rows = JOBS["jpeg"], []
    data: dict[str, Any] = {}
    for kind, suffix in (("ImageShards", "tar"), ("ImageTable", "parquet")):
        for count in (100, 1000):
            with tempfile.TemporaryDirectory() as scratch:
                first = Path(scratch, f"0000.{suffix}")
                write_shard(first, samples, "jpg") if suffix == "tar" else write_parquet(
                    first, samples
                )
                for number in range(1, count):  # only the listing is measured, so copies will do
                    shutil.copyfile(first, first.with_stem(f"{number:04}"))
                options = {"samples": job.batch_size, "kind": kind, "cache_dir": f"{scratch}/cache"}
                root = f"{scratch}/*.{suffix}"
                trial = Trial("ours.first_samples", options, root, job, job.batch_size, epochs=1)
                runs = [run_trial(trial) for _ in range(1 + setting.rounds)]
                peak = run_trial(trial, profile_memory=True)["peak_pss_mb"]
            data[f"{kind} {count}"] = runs
            listing, *later = values(runs, "first_batch_seconds")
            rows.append(
                [f"`{kind}`, {count:,} files", f"{listing:.1f}", spread(later, 2), f"{peak:.0f}"]
            )
    header = ["", "First start, s", "Later starts, s", "Peak PSS MB"]
    return tables.table(header, rows), data
