"""What release 1 offered is still there, unchanged. Later releases may only add to it.

Release 1 wrote the files in tests/stored/: never write them again. These tests use only public
names, so that they hold however the private modules are arranged.
"""

import argparse
import inspect
import json
import pickle
import random
import runpy
import zipfile
from pkgutil import resolve_name

import pytest
from support import MEAN, REPO, STD, Numbers, augment, epochs, frozen, noise

from shmloader import DataLoader, ImageFolder, ImageList, SampleError, SequentialLoader
from shmloader import transforms as T

STORED = REPO / "tests" / "stored"


def stored_json(name):
    return json.loads((STORED / name).read_text())


def stored_pickle(name):
    """NumPy 1.24 was used to write these, because NumPy 2 can read them too."""
    return pickle.loads((STORED / "pickles-1" / f"{name}.pickle").read_bytes())


PINNED = stored_json("interface-1.json")
DROP_IN = "shmloader.torch.DataLoader"  # test_torch_release_1.py checks it

# How the pickled objects were made.
STEPS = {
    "CenterCrop": lambda: T.CenterCrop((7, 9)),
    "Compose": lambda: T.Compose([T.Resize((20, 25), "lanczos"), augment(8)]),
    "Normalize": lambda: T.Normalize(MEAN, STD, inplace=True),
    "PILToTensor": T.PILToTensor,
    "RandomCrop": lambda: T.RandomCrop((40, 9), (1, 2), True, 7, "reflect"),
    "RandomHorizontalFlip": lambda: T.RandomHorizontalFlip(0.7),
    "RandomResizedCrop": lambda: T.RandomResizedCrop((6, 8), (0.2, 0.6), (0.5, 2), "nearest"),
    "RandomVerticalFlip": lambda: T.RandomVerticalFlip(0.3),
    "Resize": lambda: T.Resize(12, T.InterpolationMode.BICUBIC, max_size=14),
    "ToTensor": T.ToTensor,
}
DATASETS = {
    "ImageFolder": lambda root: ImageFolder(root, augment(4), classes=["dog", "eel", "cat"]),
    "ImageList": lambda root: ImageList(
        [f"{root}/dog/3.png", f"{root}/cat/0.png"], [7, 5], augment(4), engine="pillow"
    ),
}
ROOTS = {"files": "images", "zip": "images-1.zip", "tar": "images-1.tar"}

# An object of each class that has attributes or methods to check.
EXAMPLES = {
    **STEPS,
    "DataLoader": lambda: DataLoader(Numbers(1)),
    "ImageFolder": lambda: ImageFolder(STORED / "pack-1.zip"),
    "ImageList": lambda: ImageList(["a.png"]),
    "SampleError": lambda: SampleError("message", 0),
    "SequentialLoader": lambda: SequentialLoader(Numbers(1)),
    "Stats": lambda: DataLoader(Numbers(1)).stats(),
}


def without_additions(now, pinned):
    """`now`, less the keys and list items that `pinned` does not have."""
    if isinstance(now, dict) and isinstance(pinned, dict):
        return {key: without_additions(now[key], pinned[key]) for key in now if key in pinned}
    if isinstance(now, list) and isinstance(pinned, list):
        return [item for item in pinned if item in now]
    return now


def assert_kept(now, pinned):
    assert without_additions(now, pinned) == pinned


def signature_of(function, pinned):
    """As text, less annotations and less the new parameters that no old call can notice."""
    old_names = {text.partition("=")[0].strip(" *") for text in pinned.split(",")}
    kept, old_one_follows = [], False
    for p in reversed(inspect.signature(function).parameters.values()):
        is_required = p.default is p.empty and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)
        if p.name in old_names or is_required or old_one_follows:
            kept.insert(0, p.replace(annotation=p.empty))
            old_one_follows |= p.kind <= p.POSITIONAL_OR_KEYWORD
    return str(inspect.Signature(kept))[1:-1]


def check_name(name, make_example):
    pinned, value = PINNED["names"][name], resolve_name(name)
    module, _, short_name = name.rpartition(".")
    assert short_name in resolve_name(module).__all__
    for base in pinned.get("bases", ()):
        assert issubclass(value, resolve_name(base)), base
    if "signature" in pinned:
        assert signature_of(value, pinned["signature"]) == pinned["signature"]
    for method, signature in pinned.get("methods", {}).items():
        assert signature_of(getattr(make_example(), method), signature) == signature, method
    for attribute in pinned.get("attributes", ()):
        assert not inspect.ismethod(getattr(make_example(), attribute)), attribute
    for member, member_value in pinned.get("values", {}).items():
        assert value[member].value == member_value


@pytest.mark.parametrize("name", [name for name in PINNED["names"] if name != DROP_IN])
def test_a_public_name_keeps_its_bases_members_and_signatures(name):
    check_name(name, EXAMPLES.get(name.rpartition(".")[2]))


def parser_of(program):
    """Runs `program` up to the point where it would parse its arguments."""

    def stop(parser, *_, **__):
        raise SystemExit(parser)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit) as caught:
        patch.setattr(argparse.ArgumentParser, "parse_known_args", stop)
        if program == "train.py":
            runpy.run_path(str(REPO / program), run_name="__main__")
        else:
            runpy.run_module(program, run_name="__main__")
    return caught.value.code


def arguments_of(command):
    program, _, subcommand = command.partition(" ")
    parser = parser_of(program)
    if subcommand:
        [subcommands] = [action for action in parser._actions if action.nargs == argparse.PARSER]
        parser = subcommands.choices[subcommand]
    required = [action.metavar or action.dest for action in parser._actions if action.required]
    return {"required": " ".join(required)} | {
        flag: {
            "default": action.default,
            "nargs": action.nargs,
            "choices": list(action.choices or ()),
        }
        for action in parser._actions
        for flag in action.option_strings
    }


@pytest.mark.parametrize("command", PINNED["commands"])
def test_a_command_keeps_its_arguments_defaults_and_choices(command):
    assert_kept(arguments_of(command), PINNED["commands"][command])


def stats_keys_of(loader):
    """The keys of the record after one epoch, as "", and of each record in it."""
    with loader:
        for _ in loader:
            pass
    stats = loader.stats().to_dict()
    records = {"": stats} | stats
    return {name: list(record) for name, record in records.items() if isinstance(record, dict)}


@pytest.mark.parametrize("kind", [DataLoader, SequentialLoader])
def test_stats_keep_their_keys(kind):
    loader = kind(ImageFolder(STORED / "pack-1.zip"), 2)
    assert_kept(stats_keys_of(loader), PINNED["stats"][f"shmloader.{kind.__name__}"])


def assert_same_attributes(old, new, name):
    assert type(old) is type(new) is resolve_name(name)
    for attribute in set(PINNED["names"][name].get("attributes", ())) - {"transform", "transforms"}:
        assert getattr(old, attribute) == getattr(new, attribute), attribute


@pytest.mark.parametrize("name", STEPS)
def test_a_pickled_step_gives_the_pixels_of_a_new_one(name):
    def results(step):
        image = T.ToTensor()(noise(30, 20)) if name == "Normalize" else noise(30, 20)
        random.seed(0)
        return [frozen(step(image)) for _ in range(20)]

    old, new = stored_pickle(name), STEPS[name]()
    assert_same_attributes(old, new, f"shmloader.transforms.{name}")
    assert results(old) == results(new)


@pytest.fixture
def among_the_images(tmp_path, monkeypatch):
    """The pickled datasets have relative paths, and "." as their working directory."""
    monkeypatch.chdir(tmp_path)
    for name in (ROOTS["zip"], ROOTS["tar"]):
        (tmp_path / name).symlink_to(STORED / name)
    with zipfile.ZipFile(ROOTS["zip"]) as archive:
        archive.extractall(ROOTS["files"])


@pytest.mark.parametrize("storage", ROOTS)
@pytest.mark.parametrize("name", DATASETS)
@pytest.mark.slow
def test_a_pickled_dataset_gives_the_batches_of_a_new_one(among_the_images, name, storage):
    old, new = stored_pickle(f"{name}-{storage}"), DATASETS[name](ROOTS[storage])
    assert_same_attributes(old, new, f"shmloader.{name}")
    expected = epochs(SequentialLoader(new, 3, True))
    assert epochs(SequentialLoader(old, 3, True)) == epochs(DataLoader(old, 3, True)) == expected
    old_state, new_state = (SequentialLoader(d, 3, "blocks").state_dict() for d in (old, new))
    assert old_state == new_state


def test_pickled_stats_keep_their_values():
    stats = stored_pickle("Stats")
    assert type(stats) is resolve_name("shmloader.Stats") and stats.advice in str(stats)
    assert_kept(stats.to_dict(), stored_json("pickles-1/Stats.json"))


def test_a_pickled_sample_error_keeps_its_message_index_and_path():
    error = stored_pickle("SampleError")
    assert (type(error), error.index, error.path) == (SampleError, 1, "gone.png")
    assert str(error).startswith("Cannot load sample 1 (gone.png): ")


def test_a_stored_version_1_pack_opens_and_shuffles_as_it_did():
    dataset = ImageFolder(STORED / "pack-1.zip")
    assert (dataset.classes, dataset.targets) == (["only"], [0] * 6)
    [(images, _)] = SequentialLoader(dataset, 6, "blocks")
    assert images[:, 0, 0, 0].tolist() == [0, 1, 4, 3, 5, 2]


@pytest.mark.parametrize(
    ("name", "shuffle", "rest"),
    [("state-1.json", True, [3, 1, 5, 0]), ("blocks-state-1.json", "blocks", [2, 1, 5, 4])],
)
def test_a_stored_version_1_state_resumes(name, shuffle, rest):
    loader = SequentialLoader(ImageFolder(STORED / "pack-1.zip"), 2, shuffle)
    loader.load_state_dict(stored_json(name))
    assert [level for x, _ in loader for level in x[:, 0, 0, 0].tolist()] == rest
