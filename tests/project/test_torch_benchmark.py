"""That `make bench-scripts` runs and reports, on workloads that need only torchvision."""

import json
import subprocess
import sys

import pytest
from support import REPO

pytest.importorskip("torchvision")


def scripts(*arguments):
    command = [sys.executable, "-m", "tools.benchmark.scripts", *map(str, arguments)]
    return subprocess.run(command, cwd=REPO, capture_output=True, text=True, timeout=110)


@pytest.mark.slow
def test_a_script_is_timed_with_each_loader(folder, tmp_path):
    options = ["--limit", "24", "--rounds", "1", "--seconds", "0"]
    done = scripts("buckets", *options, "--data", folder, "--out", tmp_path)
    assert done.returncode == 0, done.stderr
    runs = json.loads((tmp_path / "scripts.json").read_text())["workloads"]["buckets"]["runs"]
    shares = {kind: run["native_share"] for kind, [run] in runs.items()}
    assert shares == {"PyTorch": None, "Drop-in": 1, "Drop-in, exact=True": 1}
    assert "24 files" in (tmp_path / "scripts.md").read_text()


@pytest.mark.slow
def test_the_samples_of_a_script_are_compared_with_pytorchs(folder, tmp_path):
    done = scripts("segmentation", "--check", "--limit", "4", "--data", folder, "--out", tmp_path)
    assert done.returncode == 0, done.stderr
    assert "segmentation: largest difference 0, and 0 if exact" in done.stdout


@pytest.mark.slow
def test_torchvisions_blur_passes_the_check_within_one_level(folder, tmp_path):
    done = scripts("simclr", "--check", "--limit", "4", "--data", folder, "--out", tmp_path)
    assert done.returncode == 0, done.stderr
    assert "simclr: largest difference" in done.stdout and "and 0 if exact" in done.stdout
