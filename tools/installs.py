"""Installs the package in each way that users do, outside the checkout, and loads a folder.

Run `make dist` first. The git install is of the last commit.
"""

from __future__ import annotations

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

from .synthetic import make_folder

REPO = Path(__file__).resolve().parent.parent
SAMPLE = REPO.parent / "shared" / "data" / "imagenet-sample"
NO_COMPILER = {"CC": "no-such-compiler", "LDSHARED": "no-such-compiler"}

# What is really there, for doctor to be held to.
PROBE = """
import hashlib, json, pathlib, sys
import shmloader
from shmloader import transforms as T

steps = T.Compose([T.RandomResizedCrop(64), T.RandomHorizontalFlip(), T.ToTensor()])
dataset, digests = shmloader.ImageFolder(sys.argv[1], steps), set()
for backend in ("process", "thread"):
    loader, digest = shmloader.DataLoader(dataset, 32, shuffle=True, backend=backend), hashlib.md5()
    for images, labels in loader:
        digest.update(images.tobytes() + labels.tobytes())
    digests.add(digest.hexdigest())
home, maps = pathlib.Path(shmloader.__file__).parent, pathlib.Path("/proc/self/maps").read_text()
print(json.dumps({
    "images": loader.stats().images,
    "complete": loader.stats().images == len(dataset),
    "digests": sorted(digests),
    "kernels": "/imaging/_kernels." in maps,
    "jpeg": "/imaging/_jpeg." in maps,
    "own_libjpeg": "/shmloader.libs/libjpeg" in maps,
    "installed": home.is_relative_to(sys.prefix),
    "typed": (home / "py.typed").exists(),
    "licensed": any(home.parent.glob("shmloader-*.dist-info/**/LICENSE")),
}))
"""


class Install(NamedTuple):
    source: str
    environment: dict[str, str]
    kernels: bool = True
    jpeg: bool = True
    own_libjpeg: bool = False


def installs(scratch: Path) -> dict[str, Install]:
    try:
        [wheel], [sdist] = (list(map(str, REPO.glob(f"dist/*.{end}"))) for end in ("whl", "tar.gz"))
    except ValueError:
        sys.exit("dist/ must hold one wheel and one sdist: run `make dist`.")
    (scratch / "jpeglib.h").write_text("#error as if it were missing\n")
    return {
        "wheel": Install(wheel, NO_COMPILER, own_libjpeg=True),
        "sdist": Install(sdist, {}),
        "git URL": Install(f"git+{REPO.as_uri()}", {}),
        "no compiler": Install(sdist, NO_COMPILER, kernels=False, jpeg=False),
        "no JPEG headers": Install(sdist, {"CPATH": str(scratch)}, jpeg=False),
    }


def run(folder: Path, program: str, *arguments: object, **environment: str) -> str:
    inherited = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    command = [program, *map(str, arguments)]
    done = subprocess.run(
        command, cwd=folder, env=inherited | environment, capture_output=True, text=True
    )
    if done.returncode:
        sys.exit(f"{program} failed:\n{done.stdout}{done.stderr}")
    return done.stdout


def try_out(install: Install, data: Path, folder: Path) -> tuple[dict[str, Any], str]:
    """What the probe found, and what doctor says."""
    run(folder, sys.executable, "-m", "venv", "venv")
    # With a cache, pip would reuse a wheel that it built under other conditions.
    options = "--no-cache-dir", "--no-compile"
    run(folder, "venv/bin/pip", "install", *options, install.source, **install.environment)
    found = json.loads(run(folder, "venv/bin/python", "-c", PROBE, data))
    return found, run(folder, "venv/bin/shmloader", "doctor")


def faults(install: Install, found: dict[str, Any], doctor: str, digest: str) -> list[str]:
    says = {line[:15].strip(): line[15:] for line in doctor.splitlines()}
    holds = {name: found[name] for name in ("complete", "installed", "typed", "licensed")}
    holds |= {name: found[name] == getattr(install, name) for name in Install._fields[2:]}
    holds |= {
        "same bytes": found["digests"] == [digest],
        "doctor on the kernels": says["Native engine"].startswith("available") == found["kernels"],
        "doctor on JPEG": says["Native JPEG"].startswith("available") == found["jpeg"],
        "doctor's advice": ("apt install" in doctor) != found["jpeg"],
        "doctor on workers": says["Workers"] == says["Threads"] == "start, deliver and stop",
    }
    return [name for name, is_so in holds.items() if not is_so]


def main() -> None:
    parser = argparse.ArgumentParser("python -m tools.installs", description=__doc__)
    parser.add_argument("--data", type=Path, help="default: a real sample, or synthetic images")
    data = parser.parse_args().data or (SAMPLE if SAMPLE.is_dir() else None)
    digest, failed = "", False
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        data = data or make_folder(scratch / "synthetic", 40, (500, 375), ".jpg")
        for number, (title, install) in enumerate(installs(scratch).items()):
            (folder := scratch / str(number)).mkdir()
            found, doctor = try_out(install, data.expanduser().resolve(), folder)
            digest = digest or found["digests"][0]
            wrong = faults(install, found, doctor, digest)
            failed |= bool(wrong)
            verdict = f"FAILED: {', '.join(wrong)}\n{doctor}" if wrong else "ok"
            print(f"{title:<17}{found['images']} images of {data.name}: {verdict}", flush=True)
    sys.exit(failed)


if __name__ == "__main__":
    main()
