"""The two jobs, and the files they run on. Measured processes import this: keep it light."""

from __future__ import annotations

import os
import zlib
from pathlib import Path
from typing import Any, NamedTuple

REPO = Path(__file__).parent.parent.parent
SAMPLE_FOLDER = REPO.parent / "shared" / "data"
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


class Job(NamedTuple):
    """Crop at random or resize, then flip and normalise, into float32 NCHW batches."""

    title: str
    random_crop: bool
    image_size: int
    batch_size: int
    suffixes: tuple[str, ...]
    files: int  # a smaller sample is copied until it has this many
    dtype: str = "float32"

    @property
    def is_jpeg(self) -> bool:
        return ".jpg" in self.suffixes


def job_from_json(fields: list[Any]) -> Job:
    job = Job(*fields)
    return job._replace(suffixes=tuple(job.suffixes))


JOBS = {
    "jpeg": Job("JPEG job", True, 224, 64, (".jpg", ".jpeg"), 2000),
    "png": Job("PNG job", False, 256, 32, (".png",), 320),
}
DOWNLOADS = {
    "jpeg": ("imagenette2*/train", "tools/download_imagenette.sh"),
    "png": ("ffhq", "tools/download_ffhq_dataset.sh"),
}
SAMPLES = {"jpeg": "imagenet-sample", "png": "ffhq-sample"}


def source_of(name: str, data: Path | None, samples: Path, downloaded: str | None = None) -> Path:
    """The folder for a job: the user's, a download, a real sample, or else synthetic images."""
    from ..synthetic import make_folder  # late, as it imports NumPy and Pillow

    if data:
        return data.expanduser()
    pattern, script = DOWNLOADS[name]
    if downloaded and (found := sorted((REPO / "data").glob(pattern))):
        return found[0]
    if downloaded == "require":
        raise SystemExit(f"Run {script} first, or give a folder with DATA=path.")
    if (sample := samples / SAMPLES[name]).is_dir():
        return sample
    count, size = (250, (500, 375)) if name == "jpeg" else (10, (1024, 1024))
    return make_folder(REPO / "data" / f"synthetic-{name}", count, size, JOBS[name].suffixes[0])


def list_images(root: Path | str, job: Job) -> tuple[list[str], list[int]]:
    """Paths and labels, as a script would find them for a loader that has no folder class."""
    paths, labels = [], []
    for label, name in enumerate(sorted(os.listdir(root))):
        for file in sorted(os.listdir(os.path.join(root, name))):
            if file.lower().endswith(job.suffixes):
                paths.append(os.path.join(root, name, file))
                labels.append(label)
    return paths, labels


def with_comment(image: bytes, comment: bytes) -> bytes:
    """Add a comment to a JPEG or PNG, so that a cache keyed by content takes it for a new file."""
    if image.startswith(b"\xff\xd8"):
        at = 2
        while b"\xff\xe0" <= image[at : at + 2] <= b"\xff\xef":  # JFIF and Exif must stay first
            at += 2 + int.from_bytes(image[at + 2 : at + 4], "big")
        added = b"\xff\xfe" + (2 + len(comment)).to_bytes(2, "big") + comment
    elif image.startswith(b"\x89PNG"):
        at, chunk = 33, b"tEXtComment\0" + comment  # after the signature and IHDR
        added = (len(chunk) - 4).to_bytes(4, "big") + chunk + zlib.crc32(chunk).to_bytes(4, "big")
    else:
        return image
    return image[:at] + added + image[at:]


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
            path.write_bytes(with_comment(original.read_bytes(), b"copy %d" % number))
        else:
            path.symlink_to(original.absolute())
    # As code, so that no name is taken for Markdown.
    name = ascii(source.resolve().name if source.name != "train" else source.resolve().parent.name)
    name = "`" + name[1:-1].replace("`", "'") + "`"
    if count > len(found):
        return f"{count} files: {count / len(found):g} copies of the {len(found)} in {name}"
    return f"{count} of the {len(found)} files in {name}"
