"""That the benchmarks run and report. No test asserts anything about their speeds."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from PIL import Image
from support import REPO

from tools.benchmark.harness import run_trial
from tools.benchmark.jobs import JOBS, list_images, stage
from tools.benchmark.trial import Trial


def benchmark(*arguments, module="tools.benchmark"):
    command = [sys.executable, "-m", module, *map(str, arguments)]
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
@pytest.mark.parametrize("function", ["rand_augment", "multi_crop"])
def test_an_augmentation_job_counts_files_and_not_views(folder, tmp_path, function):
    job = JOBS["jpeg"]._replace(batch_size=4)
    stage(folder, job, tmp_path, 6)
    # The trial itself checks the batch's shapes and its count of images.
    run = run_trial(Trial(f"ours.{function}", {}, str(tmp_path), job, files=6, epochs=1))
    assert run["stats"]["images"] == 6


@pytest.mark.slow
def test_each_run_is_logged_and_only_the_chosen_rows_are_run(folder, tmp_path):
    options = ["--job", "jpeg", "--limit", "70", "--rounds", "1", "--seconds", "0"]
    options += ["--only", "small", "--data", folder, "--out", tmp_path]
    done = benchmark("cache", "processes", *options)
    assert done.returncode == 0, done.stderr
    runs = map(json.loads, (tmp_path / "cache-runs.jsonl").read_text().splitlines())
    assert [(run["row"], run["timed_images"]) for run in runs] == [
        ("no cache", 70),
        ("a small `cache`", 70),
        ("JPEG job", 70),
    ]
    text = (tmp_path / "cache.md").read_text()
    assert all(words in text for words in ("kB an image", "| Feeder |", "| Supervisor |"))


@pytest.mark.slow
def test_a_folder_with_nothing_to_run_on_is_explained(tmp_path):
    done = benchmark("loaders", "--data", tmp_path, "--out", tmp_path)
    assert done.returncode == 1 and "Found no jpeg or png files" in done.stderr


@pytest.mark.parametrize("job", JOBS.values(), ids=list(JOBS))
def test_copies_of_a_file_have_its_pixels_and_bytes_of_their_own(folder, tmp_path, job):
    def pixels(path):
        with Image.open(path) as image:
            image.verify()  # a PNG's checksums
        with Image.open(path) as image:
            return image.tobytes()

    stage(folder, job, tmp_path, 60)
    originals, copies = list_images(folder, job)[0], list_images(tmp_path, job)[0]
    assert len({Path(path).read_bytes() for path in copies}) == 60
    assert set(map(pixels, copies)) == set(map(pixels, originals))
    # A JPEG's JFIF segment and a PNG's IHDR chunk must come first.
    starts = [{Path(path).read_bytes()[:20] for path in paths} for paths in (copies, originals)]
    assert starts[0] == starts[1]


@pytest.mark.slow
def test_the_report_on_scripts_is_made_again_from_its_json(tmp_path):
    def workload(*speeds):
        rest = dict(cpu_ms_per_image=1, peak_pss_mb=500, peak_memory_mb=600, native_share=None)
        runs = [[dict(images_per_second=speed, **rest) for speed in each] for each in speeds]
        kinds = "PyTorch", "shmloader run", "Drop-in"
        return dict(files="9 files", runs=dict(zip(kinds, runs, strict=True)))

    workloads = dict(
        csv=workload([10, 20, 40], [40, 100, 120], [20, 40, 80]),
        dino=workload([10, 10, 10], [10, 10, 10], [5, 5, 5]),
        simclr=workload([10, 10, 10], [20, 20, 20], [10, 10, 10]),
    )
    figures = dict(machine="", libraries="", workers=2, rounds=3, failed=["clip"])
    (saved := tmp_path / "saved.json").write_text(json.dumps(figures | dict(workloads=workloads)))
    done = benchmark("--redraw", saved, "--out", tmp_path, module="tools.benchmark.scripts")
    assert done.returncode == 0, done.stderr
    text = (tmp_path / "scripts.md").read_text()
    assert "| csv | 4.00 (3.00-5.00) | 2.00 (2.00-2.00) |" in text  # each round has its own ratio
    assert "| Geometric mean | 2.00 | 1.00 |" in text and "left out: clip" in text
    assert "| simclr | 2.00 (2.00-2.00) |" in text
    with Image.open(tmp_path / "scripts.png") as chart:
        assert chart.width > 300
