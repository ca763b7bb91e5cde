"""`dataset.preview()` shows what the transform made, and `repr` says what the dataset is."""

import random

import numpy as np
import pytest
from PIL import Image
from support import MEAN, PNG, STD, augment, photo, tar_with

from shmloader import (
    DatasetError,
    ImageFolder,
    ImageList,
    ImageShards,
    ImageTable,
    OptionError,
    SequentialLoader,
)
from shmloader import transforms as T

SIDE = 96
PHOTO = photo(SIDE, SIDE)
NORMALIZED = T.Compose([T.ToTensor(), T.Normalize(MEAN, STD)])


def one_image(tmp_path, transform, image=PHOTO, kind=ImageList, **options):
    image.save(tmp_path / "0.png")
    return kind([tmp_path / "0.png"], transform=transform, **options)


def tile(sheet, column=0):
    left = 4 + column * (SIDE + 4)
    return np.asarray(sheet)[4 : 4 + SIDE, left : left + SIDE].astype(int)


def bfloat16(image):
    return NORMALIZED(image).astype(pytest.importorskip("ml_dtypes").bfloat16)


@pytest.mark.parametrize(
    "transform",
    [
        None,
        T.PILToTensor(),
        T.ToTensor(),
        NORMALIZED,
        T.Compose([T.ToTensor(), T.Normalize(0.1, 2)]),
        T.Compose([NORMALIZED, lambda array: array.astype(np.float16).transpose(1, 2, 0)]),
        bfloat16,
        lambda image: np.asarray(image) / 127.5 - 1,
        lambda image: np.asarray(image, np.float32),
        lambda image: {"pixels": NORMALIZED(image), "size": 3},
        lambda image: NORMALIZED(image)[None],
    ],
)
def test_the_sheet_shows_the_image_whatever_form_it_has(tmp_path, transform):
    assert np.abs(tile(one_image(tmp_path, transform).preview()) - PHOTO).max() <= 1


def test_each_view_is_drawn_with_its_own_normalize_undone(tmp_path):
    flipped = T.Compose([T.RandomHorizontalFlip(1), T.ToTensor(), T.Normalize(0.5, 0.5)])
    sheet = one_image(tmp_path, T.MultiCrop([NORMALIZED, flipped, T.ToTensor()])).preview()
    views = tile(sheet), tile(sheet, 1)[:, ::-1], tile(sheet, 2)
    assert all(np.array_equal(view, PHOTO) for view in views)


def test_a_subclass_may_have_its_own_steps_and_samples(tmp_path):
    class Own(ImageList):
        steps = NORMALIZED

        def __getitem__(self, index):
            return {"image": self.steps(super().__getitem__(index)[0]), "label": "cat"}

    assert np.array_equal(tile(one_image(tmp_path, None, kind=Own).subset([0]).preview()), PHOTO)


@pytest.mark.parametrize("transform", [None, T.Compose([T.ToTensor(), T.Normalize(0.3, 0.2)])])
def test_grey_and_transparent_images_are_drawn(tmp_path, transform):
    grey = one_image(tmp_path, transform, mode="L").preview()
    assert np.array_equal(tile(grey), PHOTO.convert("L").convert("RGB"))
    image = PHOTO.convert("RGBA")
    image.paste((255, 0, 0, 0), (0, 0, SIDE, 16))
    drawn = tile(one_image(tmp_path, transform, image, mode="RGBA").preview())
    assert np.array_equal(drawn[16:], np.asarray(PHOTO)[16:])
    assert set(drawn[:16].ravel()) == {153, 204}


def test_the_samples_are_the_first_of_a_shuffled_loader(folder):
    dataset = ImageFolder(folder, T.RandomResizedCrop(SIDE))
    with SequentialLoader(dataset, 2, shuffle=True, seed=5) as loader:
        images, _ = next(iter(loader))
    state, sheet = random.getstate(), dataset.preview(count=2, seed=5)
    assert np.array_equal([tile(sheet), tile(sheet, 1)], images) and random.getstate() == state


def test_the_sheet_is_written_and_a_notebook_can_show_it(folder, tmp_path):
    sheet = ImageFolder(folder, augment()).preview(tmp_path / "sheet.png")
    with Image.open(tmp_path / "sheet.png") as written:
        assert np.array_equal(written, sheet)
    assert sheet._repr_png_().startswith(b"\x89PNG") and sheet.width == 6 * (SIDE + 4) + 4


def test_a_large_image_is_reduced(tmp_path):
    assert one_image(tmp_path, None, Image.new("RGB", (900, 20))).preview().width == 256 + 8


def test_a_bad_file_is_left_out_but_a_bad_step_is_raised(folder, tmp_path):
    dataset = ImageList([tmp_path / "missing.jpg", next(folder.glob("*/*"))])
    with pytest.warns(UserWarning, match=r"leaves out 1 sample, .*missing\.jpg"):
        dataset.preview()
    with pytest.raises(DatasetError, match=r"No image could be loaded.*missing\.jpg"):
        dataset[:1].preview()
    with pytest.raises(DatasetError, match="empty"):
        dataset[:0].preview()
    with pytest.raises(ZeroDivisionError):
        dataset.subset([1], lambda image: 1 / 0).preview()
    with pytest.raises(DatasetError, match=r"Cannot draw this ndarray of shape \(7,\)"):
        dataset.subset([1], lambda image: np.zeros(7)).preview()


@pytest.mark.parametrize(
    "options", [dict(path="sheet"), dict(path=8), dict(count=0), dict(seed="")]
)
def test_bad_arguments_get_an_error_that_names_them(folder, options):
    with pytest.raises(OptionError, match=next(iter(options))):
        ImageFolder(folder).preview(**options)


def test_a_repr_gives_the_source_the_counts_and_the_transform(folder):
    dataset = ImageFolder(folder, step := T.CenterCrop(8))
    assert repr(dataset) == f"<ImageFolder '{folder}': 23 samples, 3 classes, transform={step}>"
    assert repr(dataset.subset([0], None)) == (
        f"<subset of ImageFolder '{folder}': 1 sample, 3 classes, transform=None>"
    )
    assert repr(ImageList([])) == "<ImageList: 0 samples, transform=None>"


def test_a_repr_lists_nothing(tmp_path):
    paths = [tar_with(tmp_path / f"{n}.tar", [("0.png", PNG), ("0.cls", b"1")]) for n in range(3)]
    dataset = ImageShards(paths)
    assert repr(dataset) == f"<ImageShards '{paths[0]}' and 2 more: not listed yet, transform=None>"
    assert "_files" not in vars(dataset) and f"{len(dataset)} samples" in repr(dataset)


def test_a_table_has_a_repr(tmp_path):
    pa, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    parquet.write_table(rows := pa.table({"image": [PNG], "label": [0]}), tmp_path / "a.parquet")
    assert "a.parquet': not listed yet" in repr(ImageTable(tmp_path / "a.parquet"))
    assert repr(ImageTable(rows)) == "<ImageTable: 1 sample, transform=None>"


def test_a_repr_hides_the_secrets_of_a_url(folder):
    dataset = ImageFolder(folder)
    dataset.root = "https://me:secret@127.0.0.1/train.zip?signature=secret"
    assert "train.zip" in repr(dataset) and "secret" not in repr(dataset) + repr(dataset[:1])
