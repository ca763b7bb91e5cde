"""ImageShards: grouping, labels, loaders and the cached listing."""

import io
import json
import os
import pickle
import tarfile

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import PNG, Threaded, augment, encode, epochs, labels, photo, tar_with, wait_until

from shmloader import (
    DataLoader,
    DatasetError,
    ImageError,
    ImageFolder,
    ImageShards,
    OptionError,
    SampleError,
    SequentialLoader,
)
from shmloader.datasets.shards.listing import ShardLister
from shmloader.storage import files

OTHER = encode(photo(4, 3, 9), "PNG")


def npy(value):
    np.save(saved := io.BytesIO(), value)
    return saved.getvalue()


def record(number):
    return {f"key{number % 3}": [0.5] * number, "exif": None if number % 2 else "text"}


def write_shards(root, count=3, each=4):
    for shard in range(count):
        members = [
            (f"{number % each}.{extension}", data)  # each shard has the same keys
            for number in range(shard * each, shard * each + each)
            for extension, data in {
                "cls": b"%d\n" % number,
                "jpg": encode(photo(30 + number, 24, number), "JPEG"),
                "json": json.dumps(record(number)).encode(),
                "npy": npy(np.full(2, number, np.float32)),
                "txt": ("é" * number).encode(),
            }.items()
        ]
        tar_with(root / f"{shard:02}.tar", members)
    return str(root / "*.tar")


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    return write_shards(tmp_path_factory.mktemp("shards"))


@pytest.fixture
def shard(tmp_path):
    """Make a dataset of one shard. A member that is only a name is an image."""

    def make(*members, **options):
        pairs = [(member, PNG) if isinstance(member, str) else member for member in members]
        return ImageShards(tar_with(tmp_path / "a.tar", pairs), **options)

    return make


def names(dataset):
    return [path.partition(".tar/")[2] for path, _ in dataset.samples]


@pytest.mark.slow
def test_the_librarys_shards_give_the_batches_of_their_folder(folder, tmp_path):
    webdataset = pytest.importorskip("webdataset")
    images = ImageFolder(folder, augment())
    with webdataset.ShardWriter(str(tmp_path / "%03d.tar"), maxcount=10, verbose=0) as writer:
        for index, (path, label) in enumerate(images.samples):
            sample = {path[-3:]: images.read(index), "cls": label, "json": record(index)}
            writer.write(sample | {"__key__": f"v1.0/{index}", "txt": path, "npy": np.ones(3)})
    dataset = ImageShards(tmp_path / "{000..002}.tar", augment())
    assert epochs(DataLoader(dataset, 4, True)) == epochs(SequentialLoader(images, 4, True))
    kinds = "cls", "json", "txt", "npy"
    ours = ImageShards(dataset.shards, label=kinds).targets
    with open(dataset.shards[0], "rb") as file:
        members = webdataset.tariterators.tar_file_expander([{"url": "", "stream": file}])
        theirs = list(map(webdataset.Decoder([]), webdataset.tariterators.group_by_keys(members)))
    np.testing.assert_equal(ours[:10], [tuple(map(sample.get, kinds)) for sample in theirs])


@given(st.text("ab./_", min_size=1, max_size=8))
def test_names_are_split_as_the_library_splits_them(name):
    from shmloader.datasets.shards.samples import split_name

    split = pytest.importorskip("webdataset").tariterators.base_plus_ext
    if not any(part[:1] in ("", ".") for part in name.split("/")) and name[:2] != "__":
        assert (split_name(name) or (None, None)) == split(name)


@pytest.mark.parametrize("kind", [SequentialLoader, Threaded, DataLoader])
def test_labels_of_any_structure_form_batches(shards, kind):
    dataset = ImageShards(shards, augment(), label=("cls", "txt", "json", "npy"))
    with kind(dataset, 12) as loader:
        [(_, (numbers, texts, records, arrays))] = loader
    assert numbers.tolist() == arrays[:, 1].tolist() == list(range(12))
    assert texts == ["é" * n for n in range(12)] and records == list(map(record, range(12)))


@pytest.mark.parametrize("options", [{"shuffle": "blocks"}, {"cache": "10MB"}, {"cache_dir": 1}])
@pytest.mark.slow
def test_blocks_and_caches_give_the_same_batches(shards, options, tmp_path):
    dataset = ImageShards(shards, augment(), label=("txt", "json"))
    options = {"cache_dir": tmp_path} if "cache_dir" in options else options
    expected = epochs(SequentialLoader(dataset, 5, options.get("shuffle", False)), 2)
    assert epochs(DataLoader(dataset, 5, **options), 2) == expected


def test_ranks_share_an_epoch_and_resume_it(shards):
    def loader(rank):
        return SequentialLoader(ImageShards(shards, augment()), 2, True, rank=rank, world_size=2)

    first, seen = loader(0), labels(loader(1))
    seen += labels([next(batches := iter(first))])
    (later := loader(0)).load_state_dict(first.state_dict())
    assert (rest := labels(later)) == labels(batches) and sorted(seen + rest) == list(range(12))


def test_targets_and_samples(shards, monkeypatch):
    texts = ImageShards(shards, label=".TXT")
    assert texts.targets[2] == texts[2][1] == "éé" and texts.samples[-1][0].endswith("02.tar/3.jpg")
    assert pickle.loads(pickle.dumps(texts))[3][1] == "ééé"
    assert ImageShards(shards, label=None)[5][1] == 0
    assert ImageShards(shards, label=["cls"], mode="L")[5][0].shape == (24, 35)
    monkeypatch.setattr(files, "read_range", None)  # integers come with the listing
    assert ImageShards(shards).targets == list(range(12))


def test_clutter_is_no_sample_and_splits_none(shard):
    dataset = shard(
        *("README.md", "LICENSE", "__meta__/a.png", "./v1.0/._a.PNG", "./v1.0/a.PNG"),
        *("./v1.0/._a.CLS", ("./v1.0/a.CLS", b"4"), "__MACOSX/b.png", "._b.png"),
        *((f"{'é' * 120}.cls", b"5"), f"{'é' * 120}.webp"),
    )
    assert names(dataset) == ["v1.0/a.PNG", f"{'é' * 120}.webp"]
    assert [label for _, label in map(dataset.__getitem__, (0, 1))] == [4, 5]


def test_members_that_lie_apart_are_joined_unless_a_key_is_used_again(shard):
    video = "a.mp4", bytes(100_000)
    apart = shard("a.png", video, ("b.cls", b"2"), ("a.cls", b"1"), "b.png")
    assert [apart[0][1], apart[1][1]] == apart.targets == [1, 2]
    again = shard("a.png", ("b.cls", b"2"), "b.png", ("a.cls", b"3"), "a.png")
    assert again.targets == [-1, 2, 3]
    with pytest.raises(DatasetError, match=r"a\.PNG twice"):
        len(shard("a.png", "a.PNG"))


def test_the_image_is_never_guessed(shard):
    assert names(shard("a.seg.png", "a.jpg", label=None)) == ["a.jpg"]
    assert shard(("a.png", OTHER), "a.jpg", label="png")[0][1] == OTHER
    assert names(shard("a.png", "a.jpg", label=None, image="png")) == ["a.png"]
    with pytest.raises(DatasetError, match=r"several images: a\.jpg and a\.png.*image="):
        len(shard("a.png", "a.jpg", label=None))
    with pytest.raises(DatasetError, match=r"are: left\.jpg, right\.jpg.*image="):
        len(shard("a.left.jpg", "a.right.jpg", label=None))
    with pytest.raises(ImageError, match="no image member"):
        shard("a.jpg", "b.seg.png", label=None)[1]


@pytest.mark.parametrize("kind", [SequentialLoader, DataLoader])
@pytest.mark.parametrize("shuffle", [False, "blocks"])
@pytest.mark.filterwarnings("ignore:In epoch")
def test_a_missing_or_bad_member_fails_its_sample_alone(shard, kind, shuffle):
    dataset = shard(
        *("a.png", ("a.cls", b"1"), "b.png", ("c.cls", b"3"), "d.png", ("d.cls", b"cat")),
        *("e.png", ("e.cls", b"9" * 30), "f.png", ("f.cls", b"6")),
    )
    assert dataset.targets == [1, -1, 3, -1, -1, 6]
    with kind(dataset, 2, shuffle, on_error="skip", max_errors=1.0) as loader:
        assert sorted(labels(loader)) == [1, 6]
        errors = sorted(map(str, loader.errors))
    causes = "b.png): ", "no image member", ".cls member is not valid", "64 bits"
    assert all(cause in error for cause, error in zip(causes, errors, strict=True))
    with pytest.raises(SampleError, match=r"no \.cls member"):
        list(SequentialLoader(dataset))


def test_nothing_is_unpickled(shard):
    members = "a.png", ("a.npy", npy(np.array([{}]))), ("a.pyd", pickle.dumps(1))
    assert shard(*members, label="pyd")[0][1] == pickle.dumps(1)
    dataset = shard(*members, label="npy")
    assert dataset.targets == [None]
    with pytest.raises(ImageError, match="allow_pickle"):
        dataset[0]


def test_a_label_that_no_sample_has_is_one_error(shard):
    with pytest.raises(DatasetError, match=r"\.cls member.*are: jpg, json, txt.*label="):
        len(shard("a.jpg", ("a.json", b"{}"), ("a.txt", b"")))
    with pytest.raises(DatasetError, match="No samples"):
        len(shard())


def test_a_linked_image_keeps_its_own_label_in_the_cache(tmp_path):
    path = tar_with(tmp_path / "a.tar", [("a.png", PNG), ("a.cls", b"1"), ("b.cls", b"2")])
    with tarfile.open(path, "a") as archive:
        link = tarfile.TarInfo("b.png")
        link.type, link.linkname = tarfile.LNKTYPE, "a.png"
        archive.addfile(link)
    wait_until(lambda: files.version(str(path)))
    with Threaded(ImageShards(path), cache_dir=tmp_path / "cache") as loader:
        assert labels(loader) == labels(loader) == [1, 2]


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ("none-*.tar", "matches no file"),
        ("{00..03}.tar", r"03\.tar does not exist"),
        ("{00..01.tar", "braces"),
        (".", r"is a folder.*\*\.tar"),
        ("text", "not a folder, a zip or a tar"),
        ("a.tgz", "compressed as a whole.*shmloader pack a.tgz"),
        (["00.tar", "0*.tar"], "2 times"),
        ([], "at least one"),
        (7, "must be a path"),
        ("pipe:cat 00.tar", "random order"),
    ],
)
def test_the_constructor_refuses_what_is_quick_to_see(tmp_path, monkeypatch, given, message):
    monkeypatch.chdir(tmp_path)
    write_shards(tmp_path, each=1)
    tar_with("a.tgz", [("a.png", PNG)], "w:gz")
    (tmp_path / "text").write_text("<html>")
    with pytest.raises((DatasetError, OptionError), match=message):
        ImageShards(given)


@pytest.mark.parametrize("label", [3, "", (), "jpg;png", ("cls", None)])
def test_a_label_must_be_an_extension(shards, label):
    with pytest.raises(OptionError, match="label must"):
        ImageShards(shards, label=label)


@pytest.mark.parametrize("length", [700, 1536, 2048, 4000])
def test_a_cut_off_shard_is_named(tmp_path, length):
    pattern = write_shards(tmp_path)
    os.truncate(tmp_path / "01.tar", length)
    with pytest.raises(DatasetError, match=r"01\.tar is cut off"):
        len(ImageShards(pattern))


def test_only_changed_shards_are_listed_again(tmp_path, monkeypatch):
    pattern, cache, scanned, scan = write_shards(tmp_path), tmp_path / "c", [], ShardLister._scan
    tar_with(tmp_path / "03.tar", [])
    wait_until(lambda: files.version(str(tmp_path / "03.tar")))
    expected = list(ImageShards(pattern, cache_dir=cache).samples)
    monkeypatch.setattr(ShardLister, "_scan", lambda *a: scanned.append(a[1][-6:]) or scan(*a))
    with Threaded(dataset := ImageShards(pattern, augment()), 4, cache_dir=cache) as loader:
        assert labels(loader) == list(range(12)) and dataset.samples == expected and not scanned
    tar_with(tmp_path / "01.tar", [("z.png", PNG), ("z.cls", b"77")])
    assert ImageShards(pattern, cache_dir=cache).targets[3:6] == [3, 77, 8]
    assert scanned == ["01.tar"]
    assert ImageShards(tmp_path / "00.tar", label="txt", cache_dir=cache)[1][1] == "é"


def test_image_folder_points_to_image_shards(shards, tmp_path):
    with pytest.warns(UserWarning, match="use ImageShards"):
        ImageFolder(shards, classes=["."])
    members = [(f"{key}.{extension}", PNG) for key in "ab" for extension in ("jpg", "txt")]
    with pytest.warns(UserWarning, match=r'ImageShards\(\.\.\., label="txt"\)'):
        ImageFolder(tar_with(tmp_path / "a.tar", members))
