"""albumentations' `Normalize` writes to the batch slot, and the batches stay PyTorch's."""

import numpy as np
import pytest

torch = pytest.importorskip("torch")


class Normalised:
    def __init__(self, transform, keeps):
        self.transform, self.keeps, self.previous = transform, keeps, None

    def __len__(self):
        return 96

    def __getitem__(self, index):
        pixels = np.random.default_rng(index).integers(0, 256, (20, 30, 3), np.uint8)
        image = self.transform(image=pixels)["image"]
        if not self.keeps:
            return image
        if index % 24 == 0 or self.previous is None:
            self.previous = image
        return image, float(self.previous.sum())


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("keeps", [False, True])
@pytest.mark.parametrize("makes_tensor", [False, True])
def test_the_batches_are_pytorchs(keeps, makes_tensor, monkeypatch):
    from shmloader.torch import DataLoader

    monkeypatch.setenv("NO_ALBUMENTATIONS_UPDATE", "1")  # or it would ask the internet
    albumentations = pytest.importorskip("albumentations")
    steps = [albumentations.Normalize()] + [albumentations.ToTensorV2()] * makes_tensor
    dataset = Normalised(albumentations.Compose(steps), keeps)
    options = {"batch_size": 4, "num_workers": 1, "multiprocessing_context": "fork"}
    expected = list(torch.utils.data.DataLoader(dataset, **options))
    with DataLoader(dataset, exact=True, **options) as loader:
        for got, wanted in zip(loader, expected, strict=True):
            torch.testing.assert_close(got, wanted, rtol=0, atol=0, check_stride=True)
