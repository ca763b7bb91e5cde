"""Builds a sanitized copy of the package and runs the cases on it: python -m tools.fuzz"""

from __future__ import annotations

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from shmloader import system

REPO = Path(__file__).parent.parent.parent
CASES_PER_GPU_BATCH = 4000
SANITIZE = "-fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all"


def build(copy: Path) -> None:
    for name in ("shmloader", "tools"):
        shutil.copytree(REPO / name, copy / name, ignore=shutil.ignore_patterns("*.so"))
    shutil.copy(REPO / "setup.py", copy)
    (copy / "setup.cfg").write_text("[metadata]\nname = sanitized\n[options]\npackages = find:\n")
    # Python builds with -fwrapv, which would hide signed overflow from UBSan.
    flags = {"CC": "gcc", "CFLAGS": f"{SANITIZE} -g -fno-wrapv", "LDFLAGS": SANITIZE}
    command = [sys.executable, "setup.py", "--quiet", "build_ext", "--inplace"]
    subprocess.run(command, cwd=copy, env=os.environ | flags, check=True)


def sanitizer_environment() -> dict[str, str]:
    runtime = subprocess.check_output(["gcc", "-print-file-name=libasan.so"], text=True).strip()
    return os.environ | {
        "LD_PRELOAD": runtime,
        "PYTHONMALLOC": "malloc",  # so that small buffers get red zones too
        "ASAN_OPTIONS": "detect_leaks=0:allocator_may_return_null=1",  # Python leaks by design
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", type=int, default=100_000)
    parser.add_argument("--first", type=int, default=0, help="a case's number is its seed")
    arguments = parser.parse_args()
    shards, stop = system.cpu_share(), arguments.first + arguments.cases
    with tempfile.TemporaryDirectory() as copy:
        build(Path(copy))
        command = [sys.executable, "-m", f"{__package__}.cases"]
        runs = [
            subprocess.Popen(
                [*command, *map(str, (arguments.first + shard, stop, shards))],
                cwd=copy,
                env=sanitizer_environment(),
            )
            for shard in range(shards)
        ]
        statuses = [run.wait() for run in runs]
    # The GPU's kernels run in Triton's interpreter, which is slow but shows every address.
    count = str(max(1, arguments.cases // CASES_PER_GPU_BATCH))
    command = [sys.executable, "-m", f"{__package__}.gpu_cases", str(arguments.first), count]
    statuses.append(subprocess.call(command, cwd=REPO, env=os.environ | {"TRITON_INTERPRET": "1"}))
    if any(statuses):
        sys.exit("FAILED")
    print(f"{arguments.cases} cases, no finding.")


if __name__ == "__main__":
    main()
