"""That the benchmarks run and report. No test asserts anything about their speeds."""

import json
import subprocess
import sys

import pytest
from PIL import Image
from support import REPO


def benchmark(*arguments):
    command = [sys.executable, "-m", "tools.benchmark", *map(str, arguments)]
    return subprocess.run(command, cwd=REPO, capture_output=True, text=True, timeout=110)


@pytest.mark.slow
def test_a_report_is_one_document_with_its_figures_and_plots(folder, tmp_path):
    options = ["--name", "report", "--job", "jpeg", "--limit", "70", "--rounds", "1"]
    done = benchmark("loaders", "memory", *options, "--data", folder, "--out", tmp_path)
    assert done.returncode == 0, done.stderr
    text = (tmp_path / "report.md").read_text()
    assert all(words in text for words in ("70 files", "Pillow loop", "Read ring", "Mean PSS"))
    [run] = json.loads((tmp_path / "report.json").read_text())["loaders"]["JPEG job"]["DataLoader"]
    assert (
        run["stats"]["images"] == 70 and run["peak_pss_mb"] > 4 * 64 * 3 * 224 * 224 * 4 / 1e6 / 2
    )
    for name in ("report-loaders.png", "report-memory.png"):
        with Image.open(tmp_path / name) as plot:
            assert name in text and plot.width > 300


@pytest.mark.slow
def test_the_backends_are_compared_on_each_python(folder, tmp_path):
    options = ["--job", "jpeg", "--limit", "8", "--rounds", "1", "--free-threaded", sys.executable]
    done = benchmark("backends", *options, "--data", folder, "--out", tmp_path)
    assert done.returncode == 0, done.stderr
    cases = json.loads((tmp_path / "backends.json").read_text())["backends"]
    assert [len(runs) for runs in cases.values()] == [4, 6] and "x one thread" in done.stdout
    for name, [run] in cases["JPEG job: With a step in pure Python"].items():
        assert run["stats"]["parameters"]["backend"] in name.rpartition(",")[2]


@pytest.mark.slow
def test_a_folder_with_nothing_to_run_on_is_explained(tmp_path):
    done = benchmark("loaders", "--data", tmp_path, "--out", tmp_path)
    assert done.returncode == 1 and "Found no jpeg or png files" in done.stderr
