"""Zips and tars give what the folder gives."""

import os
import shlex
import shutil
import struct
import subprocess
import sys
import tarfile
import zipfile
import zlib

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import PNG, augment, epochs, seen, shmloader, tar_of, zip_of

from shmloader import (
    DataLoader,
    DatasetError,
    ImageFolder,
    ImageList,
    OptionError,
    SampleError,
    SequentialLoader,
)


def zip_with(out, *names):
    with zipfile.ZipFile(out, "w") as archive:
        for name in names:
            archive.writestr(name, PNG)
    return out


@pytest.mark.parametrize("wrapper", ["", "train/", "data/train/"])
@pytest.mark.parametrize("method", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
@pytest.mark.slow
def test_a_zip_gives_the_folders_batches(awkward, tmp_path, wrapper, method):
    archive = zip_of(awkward, tmp_path / "a.zip", wrapper, method)
    assert seen(archive, DataLoader) == seen(awkward)


def test_so_does_zip64(awkward, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(zipfile, "ZIP64_LIMIT", 10)
        archive = zip_of(awkward, tmp_path / "a.zip")
    assert b"PK\6\6" in archive.read_bytes() and seen(archive) == seen(awkward)


@pytest.mark.parametrize("name", [".", "train", "./train"])
@pytest.mark.parametrize("format", [tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
@pytest.mark.slow
def test_a_tar_gives_the_folders_batches(awkward, tmp_path, name, format):
    archive = tar_of(awkward, tmp_path / "no extension", name, format=format)
    assert seen(archive, DataLoader) == seen(awkward)


def test_the_tar_programs_links_and_undecodable_names_load(awkward, tmp_path):
    root = shutil.copytree(awkward, tmp_path / "train")
    os.link(root / "cat/1.jpg", root / "dog/hard.jpg")
    shutil.copy(root / "zebra/3.jpg", root / ".hidden.jpg")
    (root / "dog/soft.jpg").symlink_to("../.hidden.jpg")
    (root / os.fsdecode(b"dog/\xff.png")).write_bytes(PNG)
    subprocess.run(["tar", "cf", "a.tar", "train"], cwd=tmp_path, check=True)
    assert seen(tmp_path / "a.tar") == seen(root)


@pytest.mark.parametrize(("name", "target"), [("dog/1.jpg", "/elsewhere.jpg"), ("1.eel", "cat")])
def test_a_link_that_the_tar_cannot_follow_is_an_error(awkward, tmp_path, name, target):
    root = shutil.copytree(awkward, tmp_path / "train")
    (root / name).symlink_to(target)
    with pytest.raises(DatasetError, match=f"{name} is a link.*--dereference"):
        ImageFolder(tar_of(root, tmp_path / "a.tar"))


@pytest.mark.slow
def test_a_list_or_pattern_is_as_if_extracted_together(awkward, tmp_path):
    paths = sorted(awkward.rglob("*"))
    parts = [zip_of(awkward, tmp_path / f"{n}.zip", "train/", paths=paths[n::3]) for n in range(3)]
    assert seen(parts[::-1], DataLoader) == seen(tmp_path / "*.zip") == seen(awkward)
    with pytest.raises(DatasetError, match="matches no file"):
        ImageFolder(tmp_path / "*.tar")
    for bad in ([], [parts[0], parts[0]], [awkward], [1]):
        with pytest.raises(OptionError):
            ImageFolder(bad)


def test_a_name_in_two_archives_is_two_samples(tmp_path):
    assert len(ImageFolder([zip_with(tmp_path / f"{n}.zip", "a/1.png") for n in "ab"])) == 2


def test_a_folder_inside_an_archive_is_a_root(awkward, tmp_path):
    archive = zip_of(awkward, tmp_path / "a.zip", "set/train/")
    with zipfile.ZipFile(archive, "a") as more:
        more.writestr("set/val/cat/1.png", PNG)
    assert seen(archive / "set/train") == seen(awkward)
    with pytest.raises(DatasetError, match="has no folder set/test"):
        ImageFolder(archive / "set/test")


def test_an_imagelist_takes_some_of_an_archives_samples(awkward, tmp_path):
    def every_third(root):
        paths, labels = zip(*ImageFolder(root).samples[::-3], strict=True)
        return epochs(SequentialLoader(ImageList(paths, labels, augment()), 2))

    archive = zip_of(awkward, tmp_path / "a.zip")
    assert every_third(archive) == every_third(awkward)
    with pytest.raises(DatasetError, match=r"none\.jpg is missing"):
        ImageList([archive / "none.jpg"])


def test_a_lone_class_is_no_wrapper(tmp_path):
    assert ImageFolder(zip_with(tmp_path / "a.zip", "val/cat/1.png")).classes == ["cat"]
    nested = zip_with(tmp_path / "b.zip", "cat/x/1.png", "cat/y/1.png")
    assert ImageFolder(nested, classes=["ant", "cat"]).targets == [1, 1]


def test_names_as_windows_and_macos_write_them(tmp_path):
    windows = zipfile.ZipInfo("set\\cat\\1.png")
    windows.create_system = 0
    archive = zip_with(tmp_path / "a.zip", windows, "set/??/1.png", "__MACOSX/set/._cat")
    archive.write_bytes(archive.read_bytes().replace(b"/??/", "/é/".encode()))  # unmarked UTF-8
    assert ImageFolder(archive).classes == ["cat", "é"]


@pytest.mark.parametrize("compression", ["gz", "bz2", "xz"])
def test_a_compressed_tar_names_the_command(awkward, tmp_path, compression):
    archive = tar_of(awkward, tmp_path / "it's.tar", mode=f"w:{compression}")
    with pytest.raises(DatasetError) as caught:
        ImageFolder(archive)
    command = shlex.split(str(caught.value).partition("once: ")[2])
    assert command == ["shmloader", "pack", str(archive), "OUT.zip"]


@settings(max_examples=60)
@given(st.sampled_from([zip_of, tar_of]), st.floats(0, 1), st.booleans())
@pytest.mark.slow
def test_a_cut_off_archive_is_an_error(awkward, tmp_path_factory, make, share, on_a_block):
    archive = make(awkward, tmp_path_factory.mktemp("cut") / "archive")
    data = archive.read_bytes()
    length = int(share * (len(data.rstrip(b"\0")) - 1))
    archive.write_bytes(data[: length - length % 512 * on_a_block])
    with pytest.raises(DatasetError, match=r"cut off|not a folder, a zip or a tar"):
        ImageFolder(archive)


def test_a_tar_with_a_damaged_header_does_not_just_end_there(awkward, tmp_path):
    archive = tar_of(awkward, tmp_path / "a.tar", format=tarfile.GNU_FORMAT)
    archive.write_bytes(archive.read_bytes().replace(b"zebra/5.jpg", b"zebra/X.jpg"))
    with pytest.raises(DatasetError, match="or damaged"):
        ImageFolder(archive)


@pytest.mark.parametrize("shuffle", [False, "blocks"])
@pytest.mark.slow
def test_a_damaged_or_oversized_member_is_that_samples_error(awkward, tmp_path, shuffle):
    archive = zip_of(awkward, tmp_path / "a.zip")
    data = bytearray(archive.read_bytes())
    data[data.index((awkward / "zebra/4.jpg").read_bytes()) + 700] ^= 1
    archive.write_bytes(data)
    dataset = ImageFolder(archive, augment(), max_file_bytes=2000)
    loader = DataLoader(dataset, 4, shuffle, on_error="skip", max_errors=2)
    with pytest.warns(UserWarning, match="2 of 15"):
        list(loader)
    big, damaged = sorted(loader.errors, key=lambda error: error.path)
    assert big.path == f"{archive}/cat/10.PNG" and "max_file_bytes" in str(big)
    assert damaged.path == f"{archive}/zebra/4.jpg" and "checksum" in str(damaged)


def test_an_archive_that_shrinks_later_gives_errors(awkward, tmp_path):
    dataset = ImageFolder(archive := tar_of(awkward, tmp_path / "a.tar"))
    os.truncate(archive, 1024)
    with pytest.raises(SampleError, match="cut off"):
        list(SequentialLoader(dataset))


def test_other_zip_methods_point_to_pack(awkward, tmp_path):
    with pytest.raises(DatasetError, match="shmloader pack"):
        ImageFolder(zip_of(awkward, tmp_path / "a.zip", method=zipfile.ZIP_BZIP2))


@pytest.mark.slow
def test_deflate64_is_named_by_the_dataset_and_by_pack(tmp_path):
    data = bytearray((archive := zip_with(tmp_path / "a.zip", "a/1.png")).read_bytes())
    data[8] = data[data.index(b"PK\1\2") + 10] = 9
    archive.write_bytes(data)
    with pytest.raises(DatasetError, match=r"Deflate64.*7-Zip"):
        ImageFolder(archive)
    done = shmloader("pack", archive, tmp_path / "out.zip")
    assert done.returncode == 2 and "Deflate64" in done.stderr


@pytest.mark.slow
def test_a_self_extracting_zip_loads_and_can_be_packed(awkward, tmp_path):
    archive = zip_of(awkward, tmp_path / "a.exe", method=zipfile.ZIP_DEFLATED)
    archive.write_bytes(b"MZ" + bytes(70_000) + archive.read_bytes())
    assert shmloader("pack", archive, tmp_path / "out.zip").returncode == 0
    assert seen(archive) == seen(tmp_path / "out.zip") == seen(awkward)


def test_a_tar_that_starts_and_ends_like_a_zip_is_a_tar(tmp_path):
    (tmp_path / "set").mkdir()
    (tmp_path / "set/1.png").write_bytes(PNG)
    zip_with(tmp_path / "set/z.zip", "other/1.png")
    assert ImageFolder(tar_of(tmp_path / "set", tmp_path / "a.tar", "PK001")).classes == ["PK001"]


@pytest.mark.parametrize("key", ["1", "00000/1"])
def test_webdataset_labels_are_not_ignored_in_silence(tmp_path, key):
    with pytest.warns(UserWarning, match=r"\.cls files"):
        ImageFolder(zip_with(tmp_path / "a.zip", f"{key}.png", f"{key}.cls", f"1{key}.png"))


def test_a_tar_that_is_rewritten_later_gives_errors_and_not_other_images(tmp_path):
    def write(*names):
        subprocess.run(["tar", "cf", "a.tar", *names], cwd=tmp_path, check=True)

    for name in "ab":
        (tmp_path / name).mkdir()
        (tmp_path / name / "1.png").write_bytes(PNG)
    write("a", "b")
    dataset = ImageFolder(tmp_path / "a.tar")
    write("b", "a")
    with pytest.raises(SampleError, match="has changed"):
        list(SequentialLoader(dataset))
    write("--listed-incremental=snapshot", "a", "b")
    with pytest.raises(DatasetError, match="incremental"):
        ImageFolder(tmp_path / "a.tar")


def test_archives_that_may_each_have_their_own_wrapper_draw_a_warning(tmp_path):
    parts = [zip_with(tmp_path / f"{n}.zip", f"{n}/cat/1.png", f"{n}/dog/1.png") for n in "ab"]
    with pytest.warns(UserWarning, match="wrapper"):
        ImageFolder(parts)
    assert ImageFolder([parts[0] / "a", parts[1] / "b"]).targets == [0, 0, 1, 1]


def test_names_in_a_windows_code_page(tmp_path):
    entries = [zipfile.ZipInfo(name) for name in ("AA/1.png", "BB/1.png")]
    russian, japanese = "яб/1.png".encode("cp866"), "表/1.png".encode("cp932")
    field = struct.pack("<BI", 1, zlib.crc32(russian)) + "яб/1.png".encode()
    entries[0].extra = struct.pack("<HH", 0x7075, len(field)) + field
    entries[0].create_system = entries[1].create_system = 0
    data = (archive := zip_with(tmp_path / "a.zip", *entries)).read_bytes()
    archive.write_bytes(data.replace(b"AA/1.png", russian).replace(b"BB/1.png", japanese))
    with pytest.warns(UserWarning, match="which encoding"):
        assert (classes := ImageFolder(archive).classes) == [japanese[:2].decode("cp437"), "яб"]
    assert ImageFolder(archive, classes=classes).targets == [0, 1]


def legacy_zip(out, names, encoding):
    entries = [
        zipfile.ZipInfo(f"{n:#>{len(name.encode(encoding))}}") for n, name in enumerate(names)
    ]
    for entry in entries:
        entry.create_system = 0
    data = zip_with(out, *entries).read_bytes()
    for entry, name in zip(entries, names, strict=True):
        data = data.replace(entry.filename.encode(), name.encode(encoding))
    out.write_bytes(data)
    return out


@pytest.mark.parametrize("encoding", ["gbk", "cp932", "big5", "utf-8"])
def test_class_names_in_an_unknown_encoding_draw_a_warning_with_a_remedy(tmp_path, encoding):
    classes = sorted("人山木水火")
    archive = legacy_zip(tmp_path / "a.zip", [f"set/{name}/1.png" for name in classes], encoding)
    with pytest.warns(UserWarning, match="python -m zipfile --metadata-encoding gbk -e"):
        ImageFolder(archive)
    if sys.version_info >= (3, 11):
        zipfile.main(["--metadata-encoding", encoding, "-e", str(archive), str(tmp_path)])
        assert ImageFolder(tmp_path / "set").classes == classes


def test_an_unknown_encoding_that_changes_no_label_draws_no_warning(tmp_path):
    archive = legacy_zip(tmp_path / "a.zip", ["山/cat/水.png", "山/dog/木/1.png"], "gbk")
    assert ImageFolder(archive).classes == ["cat", "dog"]


def test_folders_in_dos_code_beside_files_in_utf8_add_no_class(tmp_path):
    """As Python 3.14.7 writes them."""
    data = (archive := zip_with(tmp_path / "a.zip", "AAA/", "BBB/", "été/1.png")).read_bytes()
    for stand_in, name in {b"AAA/": "été/", b"BBB/": "île/"}.items():
        data = data.replace(stand_in, name.encode("cp437"))
    archive.write_bytes(data)
    assert ImageFolder(archive).classes == ["été", "île"]
