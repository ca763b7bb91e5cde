"""Nobody loses the native engine without being told."""

import runpy
import shutil
import subprocess
import sys
import textwrap

import pytest
from reference import needs_native
from support import REPO

from shmloader.cli import doctor
from shmloader.imaging import engines

LOAD = """
    import sys, warnings
    import shmloader
    warnings.filterwarnings("always", "Pillow is used")
    list(shmloader.ImageFolder(sys.argv[1], engine="pillow"))
    print("chosen", file=sys.stderr)
    for _ in range(2):
        dataset = shmloader.ImageFolder(sys.argv[1], shmloader.transforms.CenterCrop(8))
        list(shmloader.DataLoader(dataset, n_decoders=1))
        shmloader.decode_image(dataset.read(0))
"""


def stderr_without(extensions, home, source, *arguments):
    """Run a script in `home`, beside a copy of the package that lacks some files."""
    ignore = shutil.ignore_patterns(extensions)
    shutil.copytree(REPO / "shmloader", home / "shmloader", ignore=ignore, dirs_exist_ok=True)
    command = [sys.executable, "-c", textwrap.dedent(source), *arguments]
    done = subprocess.run(command, cwd=home, capture_output=True, text=True, timeout=90)
    assert done.returncode == 0, done.stderr
    return done.stderr


@pytest.mark.parametrize(
    ("lacks", "files", "words"),
    [
        ("*.so", ["setup.py"], ["not built", "source folder", "pip install -e ."]),
        ("*.so", [], ["not built", "did not compile", "apt install"]),
        pytest.param("_jpeg*.so", [], ["JPEG decoder", "apt install"], marks=needs_native),
        ("*.so", ["shmloader/imaging/_kernels.so"], ["does not load", "_kernels.so"]),
    ],
    ids=["a clone", "no compiler", "no headers", "a broken library"],
)
@pytest.mark.slow
def test_one_warning_names_the_cause_and_a_remedy(folder, tmp_path, lacks, files, words):
    for name in files:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    before, after = stderr_without(lacks, tmp_path, LOAD, folder).split("chosen")
    assert before == "" and after.count("Pillow is used") == 1
    assert [word for word in words if word not in after] == []


@needs_native
def test_doctor_notices_wrong_pixels(monkeypatch, capsys):
    def decode(data, box, out, *others):
        first = real(data, box, out, *others)
        out[0] ^= 1
        return first

    real = engines.jpeg.decode
    monkeypatch.setattr(engines.jpeg, "decode", decode)
    assert doctor.run(None) == 1
    report = {line[:15].strip(): line[15:] for line in capsys.readouterr().out.splitlines()}
    assert "DIFFERS" in report["JPEG test"] and "matches" in report["PNG test"]


@pytest.mark.parametrize("platform", ["darwin", "linux"])
@pytest.mark.filterwarnings("ignore")  # what setuptools says as it is imported
def test_on_macos_the_build_looks_in_homebrews_folder(tmp_path, monkeypatch, platform):
    setuptools, found = pytest.importorskip("setuptools"), {}
    (prefix := tmp_path / "opt" / "jpeg-turbo").mkdir(parents=True)
    with monkeypatch.context() as patch:
        patch.setenv("HOMEBREW_PREFIX", str(tmp_path))
        patch.setattr(setuptools, "setup", found.update)
        patch.setattr(sys, "platform", platform)
        runpy.run_path(str(REPO / "setup.py"))
    [jpeg] = (each for each in found["ext_modules"] if "jpeg" in each.libraries)
    expected = [str(prefix / "include"), str(prefix / "lib")] if platform == "darwin" else []
    assert jpeg.include_dirs[:1] + jpeg.library_dirs[:1] == expected
