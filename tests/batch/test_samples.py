"""The forms that a sample and a user's dataset may take."""

import re
from collections import namedtuple
from pathlib import Path

import numpy as np
import pytest
from support import Computed, Numbers, Threaded, augment, epochs, frozen, photo

from shmloader import (
    DataLoader,
    ImageFolder,
    SampleError,
    SequentialLoader,
    decode_image,
)
from shmloader import transforms as T

Point = namedtuple("Point", "x y")
both = pytest.mark.parametrize("kind", [SequentialLoader, DataLoader, Threaded])


@both
def test_a_batch_has_the_structure_of_a_sample(kind):
    def sample(i):
        fields = {
            "views": [np.full((2, 3), i, np.float16), np.full((3, 2), i, np.uint8).T],
            "point": Point(i, i / 2),
            "meta": (f"name{i}", Path(str(i)), None, b"raw", np.str_("s")),
            "flag": i == 1,
            "narrow": np.int16(i),
            "empty": np.zeros((0, 4), np.float32),
        }
        return dict(reversed(fields.items())) if i else fields

    [batch] = kind(Computed(2, sample), 2)
    rows = np.arange(2)[:, None, None] * np.ones((2, 3))
    assert frozen(batch) == frozen(
        {
            "views": [rows.astype(np.float16), rows.astype(np.uint8)],
            "point": Point(np.array([0, 1]), np.array([0, 0.5])),
            "meta": (
                ["name0", "name1"],
                [Path("0"), Path("1")],
                [None] * 2,
                [b"raw"] * 2,
                ["s"] * 2,
            ),
            "flag": np.array([False, True]),
            "narrow": np.array([0, 1], np.int16),
            "empty": np.zeros((2, 0, 4), np.float32),
        }
    )


@both
def test_a_sample_may_be_bare(kind):
    assert [batch.tolist() for batch in kind([5, 6, 7], 2)] == [[5, 6], [7]]
    assert list(kind(["a", "b", "c"], 2)) == [["a", "b"], ["c"]]
    assert list(kind([None, None], 2)) == [[None, None]]
    [images] = kind([photo(5, 4), photo(5, 4, 1)], 2)
    assert np.array_equal(images[1], photo(5, 4, 1))


@both
@pytest.mark.parametrize(
    ("odd", "message"),
    [
        ({"x": np.zeros(3, np.float64), "y": 1}, "sample['x'] is float64 of shape (3,), but"),
        ({"x": np.zeros(1, np.float32), "y": 1}, "sample['x'] is float32 of shape (1,), but"),
        ({"x": np.zeros(3, np.float32), "y": 1.5}, "sample['y'] is float64"),
        ({"x": np.zeros(3, np.float32), "y": True}, "sample['y'] is bool"),
        ({"x": np.zeros(3, np.float32), "y": None}, "sample['y'] is of type NoneType"),
        ({"x": np.zeros(3, np.float32), "y": 2**70}, "OverflowError"),
        ({"x": [0.0, 0.0, 0.0], "y": 1}, "sample['x'] is a list of 3"),
        ({"x": np.zeros(3, np.float32)}, "sample is a dict with keys ['x']"),
        ((1, 2), "sample is a tuple of 2"),
    ],
)
@pytest.mark.slow
def test_a_sample_unlike_the_first_is_an_error_that_names_the_field(kind, odd, message):
    with pytest.raises(SampleError, match=re.escape(message)) as caught:
        list(kind([{"x": np.zeros(3, np.float32), "y": 1}] * 3 + [odd], 2))
    assert (caught.value.index, caught.value.path) == (3, None)


@both
def test_decode_gets_bytes_that_it_may_keep(kind):
    class Keeper(Numbers):
        def decode(self, i, data):
            return data

    assert list(kind(Keeper(300), 300)) == [[str(i).encode() for i in range(300)]]


def test_decode_image_gives_a_users_dataset_imagefolders_bytes(folder):
    stock = ImageFolder(folder, augment())

    class Mine:
        def __len__(self):
            return len(stock)

        def read(self, i):
            return Path(stock.samples[i][0]).read_bytes()

        def decode(self, i, data):
            return decode_image(data, stock.transform), stock.targets[i]

    assert epochs(DataLoader(Mine(), 5, True)) == epochs(SequentialLoader(stock, 5, True))


@both
def test_a_subclasss_overrides_run(kind, folder):
    class WithPaths(ImageFolder):
        def __getitem__(self, i):
            return *super().__getitem__(i), self.samples[i][0]

    class Relabelled(ImageFolder):
        def decode(self, i, data):
            return super().decode(i, data)[0], -1

    class AllFirst(ImageFolder):
        def read(self, i):
            return super().read(0)

    small = T.Resize((4, 4))
    [(_, _, paths)] = kind(WithPaths(folder, small), 23)
    assert paths == [path for path, _ in ImageFolder(folder).samples]
    [(_, labels)] = kind(Relabelled(folder, small), 23)
    assert (labels == -1).all()
    [(images, _)] = kind(AllFirst(folder, small), 23)
    assert (images == images[0]).all()


@both
def test_a_wrapper_that_forwards_attributes_is_not_bypassed(kind):
    class Reversed:
        inner = Numbers(4)

        def __len__(self):
            return 4

        def __getitem__(self, i):
            return 3 - i

        def __getattr__(self, name):
            return getattr(self.inner, name)

    assert next(iter(kind(Reversed(), 4))).tolist() == [3, 2, 1, 0]


@both
def test_a_transform_may_return_several_crops(kind, folder):
    crop = T.RandomResizedCrop(8)
    [([first, second], _)] = kind(ImageFolder(folder, lambda im: [crop(im), crop(im)]), 23)
    assert first.shape == second.shape == (23, 8, 8, 3)
    assert not np.array_equal(first, second)


@both
def test_helpers_named_read_and_decode_are_not_taken_for_the_protocol(kind):
    class Texts(Computed):
        def read(self, path): ...
        def decode(self, tokens, skip_special=True): ...

    assert next(iter(kind(Texts(3, abs), 3))).tolist() == [0, 1, 2]


def test_a_masked_array_does_not_lose_its_mask_in_silence():
    with pytest.raises(SampleError, match="mask"):
        list(SequentialLoader([np.ma.masked_equal([1, 2], 2)]))
