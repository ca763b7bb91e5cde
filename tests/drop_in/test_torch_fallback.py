"""A loader that we do not run goes to PyTorch's iterator, with the image hooks on."""

import pickle
import re
import time
import warnings

import pytest
from launching import launch, printed
from lazy_support import is_lazy
from PIL import Image
from support import REPO, Computed
from torch_support import Ours, is_ours, needs, torch

from shmloader.hooks import registry
from shmloader.torch import install, uninstall

from torchvision.transforms import functional as F  # isort: skip

data = torch.utils.data
pytestmark = pytest.mark.skipif(bool(registry.why_off()), reason="needs the native engine")

PHOTOS = """
import os, sys, types, warnings
import torch
from PIL import Image
from torch.utils import data

class Photos(data.Dataset):
    def __len__(self):
        return 4

    def __getitem__(self, i):
        image = Image.open(sys.argv[1]).crop((0, 0, 9, 9))
        is_lazy = "Pending" in str(vars(image))
        return is_lazy, image.getpixel((i, i))[0], torch.rand(())

def show(batches):
    lazy, *values = map(torch.cat, zip(*batches))
    print(bool(lazy.all()), [each.tolist() for each in values], flush=True)
"""


@pytest.mark.slow
def test_frameworks_with_iterators_of_their_own_gain_and_are_reported(tmp_path, folder):
    needs("torchdata")
    source = f"""{PHOTOS}
from torch.utils.data import dataloader
from torchdata.stateful_dataloader import StatefulDataLoader

if __name__ == "__main__":
    warnings.filterwarnings("error", "shmloader")
    torch.manual_seed(0)
    spawn = dict(num_workers=1, multiprocessing_context="spawn")
    show(dataloader._MultiProcessingDataLoaderIter(data.DataLoader(Photos(), 2, num_workers=2)))
    show(dataloader._SingleProcessDataLoaderIter(data.DataLoader(Photos(), 4)))
    show(StatefulDataLoader(Photos(), 2, **spawn))
    first, second = (StatefulDataLoader(Photos(), 2, True, num_workers=1) for _ in range(2))
    next(iter(first))
    second.load_state_dict(first.state_dict())
    show(second)
"""
    photo = folder / "class0/03.jpg"
    theirs = printed(tmp_path, source, photo, launcher=())
    ours = launch(tmp_path, source, photo, launcher=("-m", "shmloader", "run", "--report"))
    assert ours.out.splitlines() == [line.replace("False", "True") for line in theirs], ours.err
    entry = r"samples 4\n +ran on PyTorch's own workers: .*\n +decoded natively: 100% of 4 images"
    assert len(re.findall(entry, ours.err)) >= 3, ours.err


RENAMED = """
def rename(module, name):
    "Give a private name another spelling in all of the loader's code, as a release might."
    for path, each in list(sys.modules.items()):
        if path.startswith("torch.utils.data"):
            for owner in [each, *(v for v in vars(each).values() if isinstance(v, type))]:
                for value in list(vars(owner).values()):
                    function = getattr(value, "fget", value)
                    if type(function) is types.FunctionType and name in function.__code__.co_names:
                        names = [n + "2" * (n == name) for n in function.__code__.co_names]
                        function.__code__ = function.__code__.replace(co_names=tuple(names))
                if name in vars(owner):
                    setattr(owner, name + "2", vars(owner)[name])
                    delattr(owner, name)
"""


@pytest.mark.slow
def test_a_torch_that_does_not_fit_still_gives_its_batches_and_gains(tmp_path, folder):
    source = f"""{PHOTOS}{RENAMED}
warnings.simplefilter("ignore")
torch.multiprocessing.set_start_method("fork")
for name in sys.argv[2:]:
    if child := os.fork():
        assert os.waitpid(child, 0)[1] == 0, name
        continue
    if name == "_worker_loop":
        loop = data._utils.worker._worker_loop
        data._utils.worker._worker_loop = lambda *arguments: loop(*arguments)
    else:
        rename(data, name)
    torch.manual_seed(0)
    show(data.DataLoader(Photos(), 2, num_workers=2))
    import shmloader.torch
    for kind in (shmloader.torch.DataLoader, data.DataLoader):
        torch.manual_seed(0)
        if name != "_get_iterator" or kind is data.DataLoader:  # the drop-in needs no such name
            show(kind(Photos(), 2, num_workers=2))
        shmloader.torch.install()
    os._exit(0)
"""
    names = "_generate_state _worker_info _auto_collation _index_sampler _BaseDataLoaderIter"
    names += " _get_iterator default_collate_fn_map _worker_loop"
    lines = printed(tmp_path, source, folder / "class0/03.jpg", *names.split(), launcher=())
    assert [line.split()[0] for line in lines].count("True") == 15 and len(lines) == 23
    assert len({line.partition(" ")[2] for line in lines}) == 1


def test_only_one_module_has_torchs_private_names():
    private = r"torch\.[\w.]*\b_[a-zA-Z]|torch[\w.]* import _|_index_sampler|_auto_collation"
    sources = (REPO / "shmloader").rglob("*.py")
    assert [p.name for p in sources if re.search(private, p.read_text())] == ["internals.py"]


@pytest.mark.slow
def test_uninstall_undoes_everything(tmp_path, folder):
    needs("accelerate")
    source = f"""{PHOTOS}
import accelerate.data_loader, torchvision
from PIL import ImageFile

def snapshot():
    starts = "torch.utils.data.", "torchvision.transforms"
    modules = [module for name, module in sys.modules.items() if name.startswith(starts)]
    classes = [v for m in modules for v in vars(m).values() if isinstance(v, type)]
    owners = [*modules, *classes, Image.Image, ImageFile.ImageFile]
    members = ((owner, name, value) for owner in owners for name, value in vars(owner).items())
    found = {{(o, name): id(v) for o, name, v in members if name[:2] != "__" or callable(v)}}
    others = dict(data._utils.collate.default_collate_fn_map), dict(os.environ), list(sys.meta_path)
    return found, others, accelerate.data_loader.prepare_data_loader.__code__

os.environ["PYTHONPATH"] = ""
torch.multiprocessing.set_start_method("fork")
before = snapshot()
import shmloader.torch
shmloader.torch.install()
[kept] = data.DataLoader([1], collate_fn=lambda rows: [Image.open(sys.argv[1]).convert("RGB")])
for workers in (0, 1):
    show(data.DataLoader(Photos(), 4, num_workers=workers))
shmloader.torch.uninstall()
after = snapshot()
print([key for key in before[0] if before[0][key] != after[0].get(key)], before[1:] == after[1:])
print(kept[0].tobytes() == Image.open(sys.argv[1]).tobytes())
"""
    lines = printed(tmp_path, source, folder / "class0/03.jpg", launcher=())
    assert [line.split()[0] for line in lines[:2]] == ["True"] * 2
    assert lines[2:] == ["[] True", "True"]


@pytest.fixture
def installed():
    install()
    yield
    uninstall()


def test_with_no_workers_the_loop_never_meets_a_hook(installed, folder, monkeypatch):
    def sample(i):
        image = Image.open(folder / "class0/03.jpg").crop((0, 0, 9, 9))
        return is_lazy(image), F.to_tensor(image)

    original, batches = F.to_tensor, iter(data.DataLoader(Computed(3, sample)))
    assert is_ours(batches) and next(batches)[0] and F.to_tensor is original
    assert pickle.loads(pickle.dumps(original)) is original
    monkeypatch.setattr(F.F_pil, "get_image_num_channels", lambda image: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        next(batches)


def test_quick_batches_with_no_image_run_without_the_hooks(installed, monkeypatch):
    now = [0.0]
    monkeypatch.setattr(time, "perf_counter", lambda: now[0])

    def sample(i):
        now[0] += 0.01 * (i == 2)
        return hasattr(Image.Image.crop, "_unhooked")

    assert list(data.DataLoader(Computed(5, sample), None)) == [True, False, False, True, False]


def test_a_loader_out_of_order_goes_to_pytorch_but_the_drop_in_keeps_the_order(installed, tmp_path):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        loader = Ours(range(4), num_workers=2, in_order=False, exact=True)
        assert torch.cat(list(loader)).tolist() == [0, 1, 2, 3]
    source = """
        import multiprocessing, torch
        event = multiprocessing.get_context("fork").Event()

        class Late(list):
            def __getitem__(self, i):
                return i if i or event.wait(20) else -1

        options = dict(num_workers=2, in_order=False, multiprocessing_context="fork")
        for batch in torch.utils.data.DataLoader(Late("ab"), **options):
            print(int(batch)), event.set()
    """
    assert printed(tmp_path, source) == ["1", "0"]
