import os
import shutil
import signal
import tarfile
import zipfile

import numpy as np
import pytest
from support import PNG, run_script, seen, shmloader, tar_of, zip_of

from shmloader import DataLoader, ImageFolder


def pack(source, out, *flags):
    done = shmloader("pack", source, out, *flags)
    assert done.returncode == 0 and "Writing" in done.stderr, done.stderr
    return out


@pytest.mark.slow
def test_a_pack_is_an_ordinary_zip_with_every_visible_file_unchanged(awkward, tmp_path):
    out = pack(awkward, tmp_path / "out.zip")
    with zipfile.ZipFile(out) as archive:
        assert {member.compress_type for member in archive.infolist()} == {zipfile.ZIP_STORED}
        files = {name: archive.read(name) for name in archive.namelist() if name[-1] != "/"}
    assert len(files) == 16 and "labels.csv" in files
    assert all((awkward / name).read_bytes() == data for name, data in files.items())
    assert seen(out, DataLoader) == seen(awkward)
    assert os.listdir(tmp_path) == ["out.zip"]


@pytest.mark.parametrize("kind", ["w", "w:gz", "w:xz", "zip"])
@pytest.mark.slow
def test_any_tar_or_zip_can_be_packed(awkward, tmp_path, kind):
    root = shutil.copytree(awkward, tmp_path / "train")
    os.link(root / "cat/1.jpg", root / "dog/hard.jpg")
    (root / "dog/soft.jpg").symlink_to("../cat/.hidden.jpg")
    os.link(root / "cat/.hidden.jpg", root / "dog/unhidden.jpg")
    if kind == "zip":
        source = zip_of(root, tmp_path / "source", "train/", zipfile.ZIP_BZIP2)
    else:
        (root / os.fsdecode(b"dog/\xff.png")).write_bytes(PNG)
        source = tar_of(root, tmp_path / "source", "train", kind)
    assert seen(pack(source, tmp_path / "out.zip")) == seen(root)


@pytest.mark.slow
def test_classes_are_mixed_and_the_same_files_give_the_same_pack(tmp_path):
    for number in range(600):
        (folder := tmp_path / "set" / str(number // 200)).mkdir(parents=True, exist_ok=True)
        (folder / f"{number}.png").write_bytes(PNG)
    one, other = (pack(tmp_path / "set", tmp_path / name) for name in ("a.zip", "b.zip"))
    with zipfile.ZipFile(one) as archive:
        classes = np.array([int(name[0]) for name in archive.namelist() if name[-1] != "/"])
    assert 0.6 < np.mean(classes[1:] != classes[:-1]) < 0.74
    assert one.read_bytes() == other.read_bytes()


def test_a_folder_of_one_class_with_subfolders_keeps_its_labels(tmp_path):
    for name in ("x", "y"):
        (tmp_path / "set/cat" / name).mkdir(parents=True)
        (tmp_path / "set/cat" / name / "1.png").write_bytes(PNG)
    assert ImageFolder(pack(tmp_path / "set", tmp_path / "a.zip")).targets == [0, 0]


@pytest.mark.slow
def test_nothing_is_overwritten_unasked(awkward, tmp_path):
    root = shutil.copytree(awkward, tmp_path / "train")
    (out := root / "out.zip").write_text("precious")
    done = shmloader("pack", root, out)
    assert (done.returncode, out.read_text()) == (2, "precious") and "--force" in done.stderr
    with zipfile.ZipFile(pack(root, out, "--force")) as archive:
        assert "out.zip" not in archive.namelist()
    assert shmloader("pack", out, out, "--force").returncode == 2


@pytest.mark.parametrize("mode", ["w", "w:gz", "w:xz"])
@pytest.mark.slow
def test_a_cut_off_source_leaves_no_pack(awkward, tmp_path, mode):
    source = tar_of(awkward, tmp_path / "source", mode=mode, format=tarfile.GNU_FORMAT)
    os.truncate(source, 5120)
    done = shmloader("pack", source, tmp_path / "out.zip")
    assert done.returncode == 2 and "cut off" in done.stderr and "Traceback" not in done.stderr
    assert os.listdir(tmp_path) == ["source"]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.slow
def test_an_interrupted_pack_leaves_the_old_file_and_nothing_else(awkward, tmp_path, number):
    (out := tmp_path / "out.zip").write_text("old")
    run_script(
        f"""
        import contextlib, io, shmloader.cli
        signal.signal(signal.SIGINT, signal.default_int_handler)
        os.fsync = lambda _: signal.raise_signal({int(number)})
        try:
            with contextlib.redirect_stderr(io.StringIO()):
                sys.exit(shmloader.cli.main())
        except SystemExit as ending:
            assert ending.code == {128 + number}
        """,
        *("pack", awkward, out, "--force"),
    )
    assert os.listdir(tmp_path) == ["out.zip"] and out.read_text() == "old"
