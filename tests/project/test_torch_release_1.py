"""The part of test_release_1.py that needs PyTorch."""

import pytest
from test_release_1 import (
    DROP_IN,
    PINNED,
    STORED,
    assert_kept,
    check_name,
    stats_keys_of,
    stored_json,
)
from torch_support import Ours, torch

from shmloader import ImageFolder


def test_the_drop_in_keeps_its_bases_members_and_signatures():
    check_name(DROP_IN, lambda: Ours([1]))


@pytest.mark.parametrize("num_workers", [0, 1])
def test_stats_keep_their_keys(num_workers):
    loader = Ours(ImageFolder(STORED / "pack-1.zip"), 2, num_workers=num_workers)
    assert_kept(stats_keys_of(loader), PINNED["stats"][f"{DROP_IN}, num_workers={num_workers}"])


def test_a_stored_version_1_state_resumes():
    loader = Ours(list(range(9)), 2, True)
    loader.load_state_dict(stored_json("torch-state-1.json"))
    assert torch.cat(list(loader)).tolist() == [0, 5, 6, 1, 2, 8, 7]
