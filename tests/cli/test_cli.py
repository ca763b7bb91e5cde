import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from support import REPO, shmloader

from shmloader import __version__
from shmloader.imaging import engines


@pytest.mark.slow
def test_check_passes_a_good_folder(folder):
    done = shmloader("check", folder)
    *counts, file_sizes, summary = done.stdout.splitlines()
    assert (done.returncode, summary) == (0, "23 images checked: 23 good, 0 bad.")
    assert counts == [
        "Classes:   class0 (8), class1 (8), class2 (7)",
        "Formats:   JPEG RGB (17), PNG RGB (6)",
        "Width:     40 px to 106 px, median 73 px, 90% within 43 px to 103 px",
        "Height:    46 px to 90 px, median 68 px, 90% within 48 px to 88 px",
    ]
    assert file_sizes.startswith("File size: ") and "kB" in file_sizes
    assert "/23" in done.stderr  # the progress bar


@pytest.mark.slow
def test_check_lists_every_bad_file(folder, tmp_path):
    root = shutil.copytree(folder, tmp_path / "copy")
    cut = root / "class0" / "03.jpg"
    cut.write_bytes(cut.read_bytes()[:-30])
    (root / "class2" / os.fsdecode(b"page\xff.png")).write_text("<html>")
    os.mkfifo(root / "class2" / "pipe.jpg")
    done = shmloader("check", root, "--timeout", "1")
    *listed, summary = done.stdout.splitlines()
    assert (done.returncode, summary) == (1, "25 images checked: 22 good, 3 bad.")
    for line, words in zip(listed[:-5], ["03.jpg", "<html>", "timed out"], strict=True):
        assert words in line
    assert "class0 (7), class1 (8), class2 (7)" in listed[-5]


@pytest.mark.slow
def test_check_counts_every_class_and_goes_by_the_content_of_a_file(tmp_path):
    for number in range(30):
        (tmp_path / f"the class {number:02}").mkdir()
    Image.new("L", (5, 4)).save(tmp_path / "the class 01/a.jpg", "PNG")
    lines = shmloader("check", tmp_path).stdout.splitlines()
    assert all(f"the class {n:02} ({int(n == 1)})" in "\n".join(lines) for n in range(30))
    assert max(map(len, lines)) <= 100
    assert {"Formats:   PNG L (1)", "Width:     all 5 px"} <= set(lines)


@pytest.mark.slow
def test_check_on_nothing_but_bad_files(tmp_path):
    (tmp_path / "1.jpg").touch()
    done = shmloader("check", tmp_path)
    assert done.returncode == 1 and "it is empty" in done.stdout


@pytest.mark.slow
def test_preview_writes_a_sheet_that_follows_the_seed(folder, tmp_path):
    def sheet(*options):
        done = shmloader(
            "preview", folder, "--count", 6, "--image-size", 32, *options, cwd=tmp_path
        )
        assert done.returncode == 0, done.stderr
        with Image.open(tmp_path / done.stdout.split()[-1]) as image:
            return np.asarray(image)

    first = sheet()
    assert first.shape == (2 * 50 + 4, 3 * 36 + 4, 3) and first[4:36, 4:36].std() > 5
    assert np.array_equal(first, sheet("-o", "again.bmp"))
    views = sheet("--recipe", "multicrop")  # the third view is a small one
    assert views.shape == first.shape and views[4:17, 76:89].min() < views[17:36, 76:108].min()
    assert not np.array_equal(first, sheet("--seed", 1))


@pytest.mark.slow
def test_doctor_tells_the_truth():
    done = shmloader("doctor")
    assert done.returncode == 0
    assert ("libjpeg-turbo 2.1 or later" in done.stdout) != engines.HAS_JPEG
    assert all(word in done.stdout for word in ("Pillow", "CPUs", "GiB", "/dev/shm", "deliver"))
    assert str(REPO / "shmloader") in done.stdout
    assert done.stdout.count("matches Pillow") == engines.HAS_KERNELS + engines.HAS_JPEG


@pytest.mark.slow
def test_doctor_says_how_to_get_the_native_engine(tmp_path):
    shutil.copytree(
        REPO / "shmloader", tmp_path / "shmloader", ignore=shutil.ignore_patterns("*.so")
    )
    done = shmloader("doctor", cwd=tmp_path)
    assert "not built" in done.stdout and "apt install" in done.stdout


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["check", "nowhere"], "does not exist"),
        (["preview", "FOLDER", "--count", "0"], "--count"),
        (["preview", "FOLDER", "-o", "sheet"], "extension"),
        (["preview", "FOLDER", "-o", "nowhere/sheet.png"], "No such file"),
        ([], "usage"),
    ],
)
@pytest.mark.slow
def test_a_mistake_gets_a_message_and_no_traceback(folder, tmp_path, arguments, message):
    done = shmloader(*(folder if word == "FOLDER" else word for word in arguments), cwd=tmp_path)
    assert done.returncode == 2 and message in done.stderr and "Traceback" not in done.stderr


def test_the_installed_command_runs():
    command = Path(sys.executable).with_name("shmloader")
    if not command.exists():
        pytest.skip("the package is not installed")
    assert b"doctor" in subprocess.check_output([command, "--help"])


@pytest.mark.slow
def test_the_version_is_the_changelogs_newest():
    newest = re.search(r"(?m)^## (\S+)", (REPO / "CHANGELOG.md").read_text())[1]
    assert (shmloader("--version").stdout, __version__) == (f"shmloader {newest}\n", newest)
