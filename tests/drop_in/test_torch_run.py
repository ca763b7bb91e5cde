"""Unedited programs under `shmloader run`, and the ranks that they start."""

import re
import sys
from pathlib import Path

import pytest
from launching import CPU_RANKS, RUN, two_ranks
from support import program
from torch_support import assert_same, needs, torch

pytestmark = pytest.mark.slow


def python(*arguments):
    with program(sys.executable, *arguments, **CPU_RANKS, HF_HUB_OFFLINE="1") as process:
        out, err = process.communicate(timeout=110)
    assert process.returncode == 0, err
    return out, err


@pytest.fixture(scope="module", params=[1, 2], ids=["one rank", "two ranks"])
def train(request, folder, tmp_path_factory):
    """A function that runs the loops, and returns each rank's weights and what they printed."""
    needs("accelerate", "lightning", "timm", "transformers")

    def train(*launcher):
        out, ranks = tmp_path_factory.mktemp("weights"), request.param
        loops = Path(__file__).with_name("framework_loops.py")
        _, err = python(*(two_ranks() if ranks > 1 else []), *launcher, loops, folder, out)
        return [torch.load(out / f"{rank}.pt") for rank in range(ranks)], err

    return train


@pytest.fixture(scope="module")
def weights_under_python(train):
    return train()[0]


def test_frameworks_end_with_the_same_weights_as_under_python(train, weights_under_python):
    weights, report = train(*RUN, "--report")
    assert_same(weights, weights_under_python)
    assert "PyTorch's own workers" not in report
    for dataset in ("ForAccelerate", "ImageDataset", "ForTrainer", "ForLightning"):
        shares = re.findall(rf"of {dataset}: epochs.*\n +decoded natively: (\d+)%", report)
        assert len(shares) >= len(weights) and min(map(int, shares)) > 50, report


RANKS = """
import gc, multiprocessing, subprocess, sys
{start}
import torch
from PIL import Image

class Photos:
    def __len__(self):
        return 6
    def __getitem__(self, index):
        image = Image.open(sys.argv[1])
        if index % 3:
            image = image.crop((0, 0, 8, 8))
        return torch.rand(1), image.getextrema()[0][0]

def rank(name):
    noise = []
    for count in (1, 2):
        torch.manual_seed(0)
        loader = torch.utils.data.DataLoader(Photos(), 2, num_workers=count)
        noise.append(torch.cat([batch[0] for _ in range(2) for batch in loader]))
    print(name, type(iter(torch.utils.data.DataLoader([1]))).__name__, torch.equal(*noise))
    del loader
    gc.collect()

if __name__ == "__main__":
    {main}
    if sys.argv[2:]:
        sys.exit(rank("subprocess"))
    for method in {methods}:
        process = multiprocessing.get_context(method).Process(target=rank, args=[method])
        process.start()
        process.join()
    {end}
"""


def test_no_exact_and_the_report_reach_ranks_and_loaders_that_have_ended(folder, tmp_path):
    # Here it is shmloader.torch that imports torch.
    parts = dict(start="import shmloader.torch", main="", methods=["fork"], end="rank('main')")
    (tmp_path / "a.py").write_text(RANKS.format(**parts))
    out, err = python(*RUN, "--no-exact", "--report", tmp_path / "a.py", folder / "class0/03.jpg")
    assert out == "fork InstalledIterator True\nmain InstalledIterator True\n"
    entry = (
        "  DataLoader of Photos: epochs 2, batches 6, samples 12\n"
        "    decoded natively: 100% of 12 images\n"
        "    full decodes were forced by: [^\n]*getextrema[^\n]* \\(4\\)\n"
        "    waited for data: .*\n(?:    .*\n)+"
    )
    last = "  DataLoader of list: epochs 1, batches 0, samples 0\n.*no image.*\n"
    assert re.fullmatch(f"(shmloader report:\n{entry}{entry}{last}){{2}}", err), err


def test_install_reaches_the_ranks_that_a_script_starts(folder, tmp_path):
    main = "if not sys.argv[2:]: import shmloader.torch; shmloader.torch.install(exact=False)"
    end = "subprocess.run([sys.executable, *sys.argv, 'again'])"  # as Lightning does
    (tmp_path / "a.py").write_text(RANKS.format(start="", main=main, methods=["spawn"], end=end))
    out, err = python(tmp_path / "a.py", folder / "class0/03.jpg")
    assert (out, err) == ("spawn InstalledIterator True\nsubprocess InstalledIterator True\n", "")
