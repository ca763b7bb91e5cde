"""The two jobs, and the files they run on. Measured processes import this: keep it light."""

from __future__ import annotations

import os
import shutil
from pathlib import Path
from typing import NamedTuple

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


class Job(NamedTuple):
    """Crop at random or resize, then flip and normalise, into float32 NCHW batches."""

    title: str
    random_crop: bool
    image_size: int
    batch_size: int
    suffixes: tuple[str, ...]
    files: int  # a smaller sample is copied until it has this many


JOBS = {
    "jpeg": Job("JPEG job", True, 224, 64, (".jpg", ".jpeg"), 2000),
    "png": Job("PNG job", False, 256, 32, (".png",), 320),
}


def list_images(root: Path | str, job: Job) -> tuple[list[str], list[int]]:
    """Paths and labels, as a script would find them for a loader that has no folder class."""
    paths, labels = [], []
    for label, name in enumerate(sorted(os.listdir(root))):
        for file in sorted(os.listdir(os.path.join(root, name))):
            if file.lower().endswith(job.suffixes):
                paths.append(os.path.join(root, name, file))
                labels.append(label)
    return paths, labels


def stage(source: Path, job: Job, target: Path, limit: int | None) -> str | None:
    """Lay out the job's files in `target` for every loader alike, and describe them."""
    found = sorted(
        Path(folder, name)
        for folder, _, names in os.walk(source, followlinks=True)
        for name in names
        if name.lower().endswith(job.suffixes) and not name.startswith(".")
    )
    if not found:
        return None
    count = limit or max(len(found), job.files // len(found) * len(found))
    for number in range(count):
        original = found[number * len(found) // count]
        path = target / f"class{number % 10}" / f"{number:07}{original.suffix.lower()}"
        path.parent.mkdir(parents=True, exist_ok=True)
        if count > len(found):  # real copies: links would share cached pages, which sets do not
            shutil.copyfile(original, path)
        else:
            path.symlink_to(original.absolute())
    # As code, so that no name is taken for Markdown.
    name = ascii(source.resolve().name if source.name != "train" else source.resolve().parent.name)
    name = "`" + name[1:-1].replace("`", "'") + "`"
    if count > len(found):
        return f"{count} files: {count / len(found):g} copies of the {len(found)} in {name}"
    return f"{count} of the {len(found)} files in {name}"
