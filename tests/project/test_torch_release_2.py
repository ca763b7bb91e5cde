"""The part of test_release_2.py that needs PyTorch. The drop-in's states all have format 1."""

import json

import pytest
from test_release_2 import STORED, among_the_files, made, marks  # noqa: F401
from torch_support import Ours

STATES = json.loads((STORED / "torch-states.json").read_text())


@pytest.mark.parametrize("name", STATES)
def test_a_state_resumes(name):
    loader = Ours(made(name), 1, True)
    loader.load_state_dict(STATES[name]["state"])
    assert marks((images.numpy(), label) for images, label in loader) == STATES[name]["rest"]
