"""That `make bench-scripts` and `make bench-formats` run and report, with only torchvision."""

import json
import subprocess
import sys

import pytest
from support import REPO

pytest.importorskip("torchvision")


def scripts(*arguments, module="tools.benchmark.scripts"):
    command = [sys.executable, "-m", module, *map(str, arguments)]
    return subprocess.run(command, cwd=REPO, capture_output=True, text=True, timeout=110)


@pytest.mark.slow
def test_a_script_is_timed_with_each_loader(folder, tmp_path):
    options = ["--limit", "24", "--rounds", "1", "--seconds", "0"]
    done = scripts("buckets", *options, "--data", folder, "--out", tmp_path)
    assert done.returncode == 0, done.stderr
    runs = json.loads((tmp_path / "scripts.json").read_text())["workloads"]["buckets"]["runs"]
    shares = {kind: run["native_share"] for kind, [run] in runs.items()}
    assert shares == {"PyTorch": None, "Drop-in": 1, "shmloader run": None}
    assert "24 files" in (tmp_path / "scripts.md").read_text()


@pytest.mark.slow
def test_the_samples_of_a_script_are_compared_with_pytorchs(folder, tmp_path):
    done = scripts("segmentation", "--check", "--limit", "4", "--data", folder, "--out", tmp_path)
    assert done.returncode == 0, done.stderr
    assert "segmentation: largest difference 0 (shmloader run), 0 (Drop-in)" in done.stdout


@pytest.mark.slow
def test_workloads_and_routes_can_be_left_out(folder, tmp_path):
    options = ["--without", "dit", "--routes", "run", "--limit", "4", "--data", folder]
    done = scripts("simclr", "dit", "--check", *options, "--out", tmp_path)
    assert done.returncode == 0, done.stderr
    assert done.stdout == "simclr: largest difference 0 (shmloader run)\n"


@pytest.mark.slow
def test_a_format_is_timed_with_each_interface_on_distinct_files(folder, tmp_path):
    options = ["--formats", "webp", "--sizes", "small", "--limit", "40", "--rounds", "1"]
    options += ["--seconds", "0", "--data", folder, "--files", tmp_path, "--out", tmp_path]
    done = scripts(*options, module="tools.benchmark.scripts.formats")
    assert done.returncode == 0, done.stderr
    runs = json.loads((tmp_path / "formats.json").read_text())["WebP, 213 x 160"]
    assert set(runs) == {"PyTorch", "Core loader", "Drop-in", "shmloader run"}
    assert "| WebP, 213 x 160 |" in (tmp_path / "formats.md").read_text()
    assert len({path.read_bytes() for path in tmp_path.rglob("*.webp")}) == 40
