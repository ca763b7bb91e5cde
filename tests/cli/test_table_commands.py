"""`check`, `preview` and `pack` on Parquet files."""

import pytest
from PIL import Image
from support import encode, photo, shmloader

from shmloader import ImageShards

pa = pytest.importorskip("pyarrow")
parquet = pytest.importorskip("pyarrow.parquet")
pytestmark = pytest.mark.slow

IMAGES = [encode(photo(30, 20, seed), "JPEG") for seed in range(5)]


def write(folder, **columns):
    parquet.write_table(pa.table(columns), folder / "train-0.parquet")
    return folder / "train-0.parquet"


@pytest.mark.parametrize("source", ["train-0.parquet", "*.parquet", "."])
def test_check_names_the_bad_row(tmp_path, source):
    write(tmp_path, image=[*IMAGES, b"text"], label=range(6))
    done = shmloader("check", tmp_path / source)
    assert done.returncode == 1 and "train-0.parquet#5" in done.stdout
    assert "6 images checked: 5 good, 1 bad." in done.stdout


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        ([10, -1, 2] * 10, "Classes:   -1 (10), 2 (10), 10 (10)\n"),
        (["b", "a", "b"] * 10, "Classes:   a (10), b (20)\n"),
        ([f"caption {number}" for number in range(30)], "Formats"),
        ([0.5] * 30, "Formats"),
    ],
)
def test_check_counts_only_labels_that_are_classes(tmp_path, labels, expected):
    done = shmloader("check", write(tmp_path, image=IMAGES * 6, label=labels))
    assert done.returncode == 0 and done.stdout.startswith(expected), done.stderr


def test_preview_needs_no_label_and_takes_other_columns(tmp_path):
    table, out = write(tmp_path, img=IMAGES), tmp_path / "sheet.png"
    assert "Its columns are 'img'" in shmloader("preview", table, "-o", out).stderr
    assert "Wrote 5 samples" in shmloader("preview", table, "-o", out, "--image-key", "img").stdout
    with Image.open(out) as sheet:
        assert sheet.width > 224


def test_a_pack_has_each_image_with_its_label_and_names_what_it_lacks(tmp_path):
    table = write(tmp_path, image=IMAGES, label=range(5), text=list("abcde"))
    done = shmloader("pack", table, out := tmp_path / "out.zip", "--label-key", "text")
    assert "label='txt'" in done.stdout and "does not have the columns 'label'" in done.stderr
    pack = ImageShards(out, label="txt")
    found = {pack[index][1]: pack.read(index)[:-1] for index in range(len(pack))}
    assert found == dict(zip("abcde", IMAGES, strict=True))
