"""Two runs share a cache on a small disk, while their writers are killed and the disk fills up."""

from __future__ import annotations

import os
import random
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import psutil

from shmloader import SequentialLoader
from shmloader.cache import disk

from . import REPO, checksums, dataset, require

_EPOCHS = 3  # the runs repeat these

_RUN = f"""
import itertools, sys, warnings
from shmloader import DataLoader
from tools.stress import checksums, dataset
warnings.filterwarnings("ignore", "Starting the workers")
options = dict(cache="1GB", cache_dir=sys.argv[2], n_decoders=2, persistent_workers=True)
loader = DataLoader(dataset(sys.argv[1]), 16, True, **options)
for epoch in itertools.cycle(range({_EPOCHS})):
    loader.set_epoch(epoch)
    found = checksums(loader)
    print(epoch, loader.stats().cache_hits, *found, flush=True)
"""


def soak_shared_cache(root: Path, count: int, seed: int) -> str:
    """Run `main` in a mount namespace, where a tmpfs can stand for a disk that may be filled."""
    with tempfile.TemporaryDirectory() as disk:
        mount = 'mount -t tmpfs -o size=64m tmpfs "$0" && exec "$@"'
        prefix = ["unshare", "--map-root-user", "--mount", "sh", "-c", mount, disk]
        if subprocess.run([*prefix, "true"], capture_output=True).returncode:
            return "The shared cache was not tried, because this machine allows no mount namespace."
        command = [sys.executable, "-m", __name__, str(root), disk, str(count), str(seed)]
        done = subprocess.run([*prefix, *command], cwd=REPO, stdout=subprocess.PIPE, text=True)
    require(not done.returncode, "the soak of the shared cache")
    return done.stdout.strip()


class _Run:
    """A training process. It logs the checksums of each epoch."""

    def __init__(self, root: Path, cache: Path, logs: Path) -> None:
        self._log = logs / f"{len(os.listdir(logs))}.out"
        with self._log.open("w") as out, self._log.with_suffix(".err").open("w") as err:
            command = [sys.executable, "-c", _RUN, str(root), str(cache)]
            self.process = subprocess.Popen(command, cwd=REPO, stdout=out, stderr=err)

    def await_epoch(self) -> None:
        before, deadline = self._log.stat().st_size, time.monotonic() + 120
        while self._log.stat().st_size == before:
            problem = self._log.with_suffix(".err").read_text()
            require(self.process.poll() is None, f"a run ended:\n{problem}")
            require(time.monotonic() < deadline, "a run hangs")
            time.sleep(0.01)

    def kill_decoder(self, rng: random.Random) -> None:
        with suppress(psutil.NoSuchProcess, IndexError):
            [supervisor] = psutil.Process(self.process.pid).children()
            # The feeder is the only child with threads.
            rng.choice([p for p in supervisor.children() if p.num_threads() == 1]).kill()

    def kill(self) -> None:
        self.process.kill()
        self.process.wait()


def _fill(path: Path) -> None:
    with suppress(OSError), path.open("ab", 0) as file:
        while True:
            file.write(bytes(1 << 20))


def _damage(cache: Path, rng: random.Random) -> None:
    """Remove or cut most records, so that the decoders are writing when they are killed."""
    for _, size, path in disk.records(str(cache)):
        with suppress(FileNotFoundError):
            if (draw := rng.random()) < 0.4:
                os.unlink(path)
            elif draw < 0.8:
                os.truncate(path, rng.randint(0, size))


def _disturb(root: Path, disk: Path, logs: Path, count: int, rng: random.Random) -> Counter[str]:
    cache, done = disk / "cache", Counter[str]()
    runs = [_Run(root, cache, logs) for _ in range(2)]
    try:
        for step in range(count):
            for run in runs:
                run.await_epoch()
            _damage(cache, rng)
            for _ in range(4):
                time.sleep(rng.uniform(0, 0.04))
                rng.choice(runs).kill_decoder(rng)
                done["decoders killed"] += 1
            if step % 5 == 2:
                _fill(disk / "filler")
                done["times full"] += 1
            elif step % 5 == 4:  # new runs, because a run that found the disk full writes no more
                (disk / "filler").unlink()
                for number, run in enumerate(runs):
                    run.kill()
                    runs[number] = _Run(root, cache, logs)
                    done["runs killed"] += 1
    finally:
        for run in runs:
            run.kill()
    return done


def main() -> None:
    root, disk, count, seed = Path(sys.argv[1]), Path(sys.argv[2]), *map(int, sys.argv[3:])
    oracle = SequentialLoader(dataset(root), 16, True)
    expected = [checksums(oracle) for _ in range(_EPOCHS)]
    with tempfile.TemporaryDirectory() as folder:
        done = _disturb(root, disk, logs := Path(folder), count, random.Random(seed))
        # A run that is killed may leave half a line.
        lines = [line for log in logs.glob("*.out") for line in log.read_text().split("\n")[:-1]]
        was_full = any("takes no more" in log.read_text() for log in logs.glob("*.err"))
    for epoch, hits, *found in (map(int, line.split()) for line in lines):
        require(found == expected[epoch], f"epoch {epoch} differs from SequentialLoader's")
        done["cache hits"] += hits
    require(done["cache hits"] and was_full, "the cache was not used, or was never full")
    events = ", ".join(f"{number} {what}" for what, number in done.items())
    print(f"{len(lines)} epochs of two runs on one cache, each as SequentialLoader's: {events}")


if __name__ == "__main__":
    main()
