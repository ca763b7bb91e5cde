"""Sets as people download and copy them get the right labels, or a message with a remedy."""

import io
import re
import shlex
import tarfile
import unicodedata
import zipfile

import numpy as np
import pytest
from support import PNG, encode, noise, seen, shmloader, tar_of, zip_of

from shmloader import DatasetError, ImageFolder, ImageList, SampleError, SequentialLoader

WORDNET = ["n01440764", "n01443537", "n02102040"]


def make(root, *names):
    for seed, name in enumerate(names):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(encode(noise(9, 9, seed), "PNG"))
    return root


def write_tar(path, files, format=tarfile.PAX_FORMAT):
    path.parent.mkdir(exist_ok=True)
    with tarfile.open(path, "w", format=format) as archive:
        for name, data in files:
            (member := tarfile.TarInfo(name)).size = len(data)
            archive.addfile(member, io.BytesIO(data))
    return path


def loose_tars(folder, names):
    return [write_tar(folder / f"{name}.tar", [("1.png", PNG)]) for name in names]


def pack(source, out):
    done = shmloader("pack", source, out)
    assert done.returncode == 0, done.stderr
    return out


@pytest.mark.parametrize("format", [tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
@pytest.mark.parametrize("wrapper", ["", "long" * 30 + "/"], ids=["short", "long"])
@pytest.mark.parametrize("shuffle", [False, "blocks"])
def test_a_reordered_tar_never_gives_another_files_image(tmp_path, format, wrapper, shuffle):
    files = [(f"{wrapper}{n}/{1 - n}.bmp", encode(noise(4, 4, n), "BMP")) for n in range(2)]
    dataset = ImageFolder(write_tar(tmp_path / "a.tar", files, format))
    assert np.array_equal(dataset[1][0], noise(4, 4, 1))
    write_tar(tmp_path / "a.tar", files[::-1], format)
    with pytest.raises(SampleError, match="has changed"):
        list(SequentialLoader(dataset, 1, shuffle))


@pytest.fixture
def imagenet(tmp_path):
    """The folder "extracted", and "train" with one tar for each of its classes."""
    make(tmp_path / "extracted", *(f"{name}/{n}.JPEG" for name in WORDNET for n in range(3)))
    (tmp_path / "train").mkdir()
    for name in WORDNET:
        tar_of(tmp_path / "extracted" / name, tmp_path / "train" / f"{name}.tar")
    return tmp_path


def test_a_folder_of_tars_names_the_pattern_that_gives_a_class_for_each(imagenet):
    with pytest.raises(DatasetError, match="holds archives") as caught:
        ImageFolder(imagenet / "train")
    assert seen(re.search('"(.*)"', str(caught.value))[1]) == seen(imagenet / "extracted")
    assert ImageFolder(imagenet / "train/n02102040.tar", classes=WORDNET).targets == [2] * 3
    assert ImageFolder(imagenet / "train/*.tar", classes=["."]).targets == [0] * 9


@pytest.mark.parametrize(("name", "mode"), [(".", "w"), ("winter21", "w:gz")])
@pytest.mark.slow
def test_a_tar_of_tars_names_the_command_that_gives_a_class_for_each(imagenet, name, mode):
    outer = tar_of(imagenet / "train", imagenet / "the set.tar", name, mode)
    with pytest.raises(DatasetError, match="shmloader pack") as caught:
        ImageFolder(outer)
    source, _ = shlex.split(str(caught.value).partition("shmloader pack")[2])
    assert seen(pack(source, imagenet / "out.zip")) == seen(imagenet / "extracted")


def test_tars_that_are_only_partly_extracted_draw_a_warning(imagenet):
    make(imagenet / "train", f"{WORDNET[0]}/1.JPEG")
    with pytest.warns(UserWarning, match=f"2 archives .* such as {WORDNET[1]}"):
        ImageFolder(imagenet / "train")
    assert (
        ImageFolder(make(imagenet / "train", *(f"{n}/1.JPEG" for n in WORDNET))).classes == WORDNET
    )


@pytest.mark.parametrize(
    "names", ["cat dog", "00001_oak 00002_elm", "ship train", "parrot partridge"]
)
def test_archives_that_are_named_in_words_are_classes(tmp_path, names):
    dataset = ImageFolder(loose_tars(tmp_path, names.split())[::-1])
    assert (dataset.classes, dataset.targets) == (names.split(), [0, 1])


@pytest.mark.parametrize(
    "names", ["00000 00001", "shard-1 shard-2", "train val", "train-0-of-2 train-1-of-2"]
)
def test_shards_of_loose_images_are_one_class(tmp_path, names):
    assert ImageFolder(loose_tars(tmp_path, names.split())).classes == ["."]


@pytest.mark.parametrize("names", ["0 1", "class_1 class_2", "a1 a2 b1", "part_aa part_ab"])
def test_archives_that_may_be_shards_or_classes_draw_a_warning(tmp_path, names):
    tars = loose_tars(tmp_path, names := names.split())
    with pytest.warns(UserWarning, match="all images have label 0"):
        assert ImageFolder(tars).classes == ["."]
    assert ImageFolder(tars, classes=names).targets == list(range(len(names)))
    assert ImageFolder(tars, classes=["."]).targets == [0] * len(names)


@pytest.mark.parametrize(("name", "classes"), [("1.png", ["."]), ("set/cat/1.png", ["cat"])])
@pytest.mark.slow
def test_packing_shards_keeps_every_file_and_adds_no_class(tmp_path, name, classes):
    for number in range(3):
        write_tar(tmp_path / f"set/shard-{number}.tar", [(name, PNG), (".hidden.png", PNG)])
    dataset = ImageFolder(pack(tmp_path / "set", tmp_path / "out.zip"))
    assert (dataset.classes, len(dataset)) == (classes, 3)


@pytest.mark.slow
def test_an_archive_beside_images_is_packed_as_a_file(tmp_path):
    [inner] = loose_tars(make(tmp_path / "set", "cat/1.png"), ["backup"])
    out = pack(tar_of(tmp_path / "set", tmp_path / "a.tar"), tmp_path / "out.zip")
    with zipfile.ZipFile(out) as archive:
        assert archive.read("backup.tar") == inner.read_bytes()
    assert len(ImageFolder(out)) == 1


SYSTEM = ["@eaDir", "lost+found", "$RECYCLE.BIN", "$Recycle.Bin", "#recycle"]


@pytest.mark.slow
def test_system_folders_give_no_class_and_no_sample(tmp_path):
    expected = seen(root := make(tmp_path / "set", "cat/1.png", "dog/deep/2.png"))
    for name in [*SYSTEM, "System Volume Information"]:
        make(root, f"{name}/1.png", f"cat/{name}/1.png/THUMB.png", f"dog/deep/{name}/1.png")
    archives = tar_of(root, tmp_path / "a.tar", "set"), zip_of(root, tmp_path / "a.zip")
    for source in (root, *archives, pack(root, tmp_path / "out.zip")):
        assert seen(source) == expected


def test_a_wildcard_skips_system_folders_and_a_path_may_name_one(tmp_path):
    loose_tars(tmp_path, ["cat", "dog", "#recycle/ant", "#recycle/bee"])
    assert ImageFolder(tmp_path / "**/*.tar").classes == ["cat", "dog"]
    assert ImageFolder(tmp_path / "#recycle/*.tar").classes == ["ant", "bee"]


@pytest.mark.parametrize("stored", ["NFC", "NFD"])
@pytest.mark.parametrize("given", ["NFC", "NFD"])
def test_classes_and_paths_in_archives_may_be_in_either_unicode_form(tmp_path, stored, given):
    root = make(tmp_path / "set", unicodedata.normalize(stored, "été/x/1.png"))
    classes = [unicodedata.normalize(given, name) for name in ("zèbre", "été")]
    for source in (root, zip_of(root, tmp_path / "a.zip")):
        dataset = ImageFolder(source, classes=classes)
        assert (dataset.classes, dataset.targets) == (classes, [1])
    assert ImageFolder(source / classes[1]).classes == ["x"]
    assert ImageList([source / classes[1] / "x/1.png"]).samples == [(dataset.samples[0][0], 0)]


@pytest.mark.parametrize("other", ["fox", "été"])
def test_decomposed_names_that_change_the_labels_draw_a_warning(tmp_path, other):
    make(tmp_path, unicodedata.normalize("NFD", "été/1.png"), f"{other}/1.png")
    with pytest.warns(UserWarning, match="decomposed"):
        dataset = ImageFolder(tmp_path)
    classes = sorted({unicodedata.normalize("NFC", name) for name in dataset.classes})
    assert ImageFolder(tmp_path, classes=classes).targets == [len(classes) - 1, 0]


def test_numbered_classes_that_sort_otherwise_as_text_draw_one_warning(tmp_path):
    assert ImageFolder(make(tmp_path, "1/a.png", "2/a.png")).targets == [0, 1]
    with pytest.warns(UserWarning, match='"10" has label 1') as warned:
        dataset = ImageFolder(make(tmp_path, "10/a.png"))
    assert (len(warned), dataset.classes) == (1, ["1", "10", "2"])
    assert ImageFolder(tmp_path, classes=sorted(dataset.classes, key=int)).targets == [0, 2, 1]


def test_an_mpo_file_gives_its_first_picture(tmp_path):
    noise(16, 8).save(tmp_path / "a.MPO", save_all=True, append_images=[noise(16, 8, 1)])
    noise(16, 8).save(tmp_path / "b.jpg")
    (first, _), (second, _) = ImageFolder(tmp_path, classes=["."])
    assert np.array_equal(first, second)


def test_images_with_rare_extensions_are_not_dropped_in_silence(tmp_path):
    with pytest.warns(UserWarning, match=r"left out: 1 \.tga.*ImageList"):
        assert len(ImageFolder(make(tmp_path, "1.png", "2.tga"))) == 1
