"""The report says what each loader has gained, whichever iterator ran it."""

import re
import time
import warnings

import pytest
from launching import launch
from PIL import Image
from torch_support import Theirs, passes_in_a_fork

from shmloader import OptionError
from shmloader.hooks import registry
from shmloader.torch import install, report, uninstall

from torchvision import transforms as T  # isort: skip

pytestmark = pytest.mark.skipif(bool(registry.why_off()), reason="needs the native engine")

ITERATORS = {
    "our workers": dict(num_workers=1),
    "no workers": dict(num_workers=0),
    "PyTorch's workers": dict(num_workers=2, in_order=False),
    "PyTorch's persistent workers": dict(num_workers=2, in_order=False, persistent_workers=True),
}


def spin(image):
    end = time.thread_time() + 0.01
    while time.thread_time() < end:
        pass
    return image


class Photos:
    def __init__(self, path, *steps):
        self.path, self.steps = path, T.Compose([T.CenterCrop(8), *steps, T.ToTensor()])

    def __len__(self):
        return 12

    def __getitem__(self, index):
        return self.steps(Image.open(self.path))


def words_of_the_report():
    return " ".join(report().split())


@pytest.mark.parametrize("options", ITERATORS.values(), ids=ITERATORS)
def test_it_gives_the_wait_the_native_share_the_slowest_call_and_advice(folder, options):
    def check():
        warnings.simplefilter("ignore")
        install(report=True)
        loader = Theirs(Photos(folder / "class0/03.jpg", spin), 2, **options)
        assert [len(list(loader)) for _ in range(2)] == [6, 6]
        text = words_of_the_report()
        assert "DataLoader of Photos: epochs 2, batches 12, samples 24" in text
        assert ("ran on PyTorch's own workers" in text) == ("in_order" in options)
        assert "decoded natively: 100% of 24 images" in text
        assert re.search(r"waited for data: [1-9]\d*% of the loop's time", text), text
        assert re.search(r"for one sample: [\d.]+ ms \(\d+%\): spin", text), text
        advice = "The step spin is slow" if options["num_workers"] else "Set num_workers above 0"
        assert f"try next: {advice}" in text, text
        assert repr(report()) == str(report())
        uninstall()

    passes_in_a_fork(check)


def test_the_advice_names_the_options_of_a_script(tmp_path):
    def check():
        Image.effect_noise((999, 999), 50).save(tmp_path / "noise.gif")
        install(report=True)
        list(Theirs(Photos(tmp_path / "noise.gif"), 2, num_workers=1))
        text = words_of_the_report()
        assert "decoded natively: 0% of 12 images" in text
        assert "decoding by the script's own library" in text
        assert "GIF is a slow format" in text and "--cache" in text, text
        uninstall()

    passes_in_a_fork(check)


def test_without_measurements_it_says_how_to_get_them():
    def check():
        install()
        list(Theirs([1]))
        assert "install(report=True)" in report()
        install(report=True)
        assert "no loader has started" in report()
        with pytest.raises(OptionError, match="report"):
            install(report="yes")

    passes_in_a_fork(check)


@pytest.mark.slow
def test_install_prints_it_at_exit(tmp_path):
    source = """
    import shmloader.torch, torch
    shmloader.torch.install(report=True)
    list(torch.utils.data.DataLoader(range(6), 2))
    print(shmloader.torch.report())
    """
    outcome = launch(tmp_path, source, launcher=())
    assert "waited for data" in outcome.out and outcome.err == outcome.out
