"""How a saved state identifies its dataset."""

import hashlib
import os
from urllib.parse import unquote

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shmloader import ImageList, SequentialLoader
from shmloader.epoch import states

PATHS = st.builds(
    str.__add__,
    st.sampled_from(["", "/", "http://host/", "s3://bucket/"]),
    st.lists(st.sampled_from([*"ab/?é日", "%20", "%2F", os.fsdecode(b"\xff")])).map("".join),
)
LABELS = [
    st.integers(-3, 2**40),
    st.floats(),
    st.booleans(),
    st.text("a/é"),
    st.lists(st.integers(0, 1), min_size=2, max_size=2),
    st.sampled_from([None, 1, "a", b"b"]),
]


@settings(max_examples=20)
@given(st.data())
@pytest.mark.parametrize("label", LABELS, ids=range(len(LABELS)))
def test_the_digest_is_that_of_release_1(label, data):
    samples = data.draw(st.lists(st.tuples(PATHS, label), min_size=1, max_size=12))
    dataset = ImageList(*zip(*samples, strict=True))
    digest = hashlib.blake2b(digest_size=8)
    for path, value in dataset.samples:
        is_http = path.startswith("http://")
        plain = unquote(path.partition("?")[0], errors="surrogateescape") if is_http else path
        shown = value.tolist() if isinstance(value, np.ndarray | np.generic) else value
        digest.update(os.fsencode(f"{plain.rpartition('/')[2]}/{shown}/"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(states, "_CHUNK", 5)
        state = SequentialLoader(dataset).state_dict()
    assert state["dataset"] == f"{len(samples)} files with digest {digest.hexdigest()}"
