"""Folders whose links would repeat samples, or whose layout gives labels that mean nothing."""

import pytest
from support import PNG

from shmloader import ImageFolder


def write(root, names):
    for name in names.split():
        (path := root / f"{name}.png").parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(PNG)
    return root


def test_an_image_keeps_its_own_class_whatever_links_to_it(tmp_path):
    root, outside = write(tmp_path / "root", "cat/0 dog/0"), write(tmp_path / "outside", "0 sub/1")
    links = {
        "cat/other": "../dog",
        "dog/other": "../cat",
        "alias": "dog",
        "cat/1.png": "../dog/0.png",
    }
    links |= {"eel": outside, "fox": outside / "sub", "gnu": outside}
    for name, target in links.items():
        (root / name).symlink_to(target)
    write(root, "_temporary/cat/0")
    with pytest.warns(UserWarning, match="6 links in .* are left out"):
        dataset = ImageFolder(root)
    found = [
        (path[len(f"{root}/") : -4], dataset.classes[label]) for path, label in dataset.samples
    ]
    assert found == [("cat/0", "cat"), ("dog/0", "dog"), ("eel/0", "eel"), ("fox/1", "fox")]
    assert dataset.classes == ["alias", "cat", "dog", "eel", "fox", "gnu"]


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ("train/cat/0 train/dog/0 val/cat/0 val/dog/0", '"train" and "val" are taken for'),
        ("seg_a/cat/0 seg_a/dog/0 seg_b/cat/0 seg_b/dog/0", "one with splits"),
        ("Training/0 Testing/0", "one with splits"),
        ("train2017/cat/0 train2017/dog/0 extra/0", "one with splits"),
        ("photos/cat/0 photos/dog/0", '"photos" is the only class'),
        ("0 1", "no class folders"),
    ],
)
def test_a_layout_that_gives_meaningless_labels_says_so(tmp_path, names, message):
    with pytest.warns(UserWarning, match=message):
        classes = ImageFolder(write(tmp_path, names)).classes
    assert len(ImageFolder(tmp_path, classes=classes)) == len(names.split())


@pytest.mark.parametrize("names", ["bus/0 train/0", "a/images/0 b/images/0", "cat/0 cat/1"])
def test_usual_layouts_draw_no_warning(tmp_path, names):
    assert len(ImageFolder(write(tmp_path, names))) == 2
