"""Two gloo ranks under torchrun, on loopback."""

import json
import shutil

import torch_support  # noqa: F401
from launching import finish_torchrun

from shmloader import ImageFolder

RANK = """
import json, sys, warnings
import torch, torchvision, shmloader, shmloader.torch
from shmloader import transforms as T
warnings.simplefilter("ignore")
torch.distributed.init_process_group("gloo")
rank, root = torch.distributed.get_rank(), sys.argv[1]
paths = [path for path, _ in shmloader.ImageFolder(root).samples]
ours = shmloader.ImageList(paths, range(23), T.Resize((8, 8)))
V = torchvision.transforms
theirs = torchvision.datasets.ImageFolder(root, V.Compose([V.Resize((8, 8)), V.ToTensor()]))
theirs.samples = list(zip(paths, range(23)))
sampler = torch.utils.data.DistributedSampler(theirs, shuffle=False)
lenient = dict(on_error="skip", max_errors=1.0)
loaders = [shmloader.DataLoader(ours, 2, rank=rank, world_size=2, **lenient)] + [
    shmloader.torch.DataLoader(theirs, 1, sampler=sampler, num_workers=1, native=native, **lenient)
    for native in (True, False)
]
one = torch.ones(1)  # kept: PyTorch 2.6 can hang at the end if gloo's thread has to free it
results = []
for loader in loaders:
    results.append([])
    for _, labels in loader:
        torch.distributed.all_reduce(one)  # hangs if the other rank has fewer steps
        results[-1].append(labels.tolist())
json.dump(results, open(f"{root}/{rank}.json", "w"))
torch.distributed.destroy_process_group()
"""


def test_an_odd_set_with_bad_files_on_one_rank_is_covered_exactly_once(folder, tmp_path):
    root = shutil.copytree(folder, tmp_path / "set")
    bad = {0, 1, 8}
    for index, (path, _) in enumerate(ImageFolder(root).samples):
        if index in bad:
            open(path, "w").close()
    (tmp_path / "rank.py").write_text(RANK)
    finish_torchrun(tmp_path / "rank.py", root)
    core, by_row, whole = zip(
        *(json.loads((root / f"{r}.json").read_text()) for r in range(2)), strict=True
    )
    good = sorted(set(range(23)) - bad)
    assert core[0][0] == [] and all(core[1]) and len(core[0]) == len(core[1]) == 6
    for ranks in (core, by_row):
        assert sorted(i for steps in ranks for step in steps for i in step) == good
    assert [len(steps) for steps in (*by_row, *whole)] == [12] * 4
