"""Hugging Face's image processors give their own results with the hooks."""

import pytest
from lazy_support import count_kernels, lazily, opened, outcome
from PIL import Image
from support import encode, photo

# isort: split
from test_torch_lazy_tensors import described

from shmloader.hooks import resize
from shmloader.imaging import engines

pytestmark = pytest.mark.skipif(not engines.HAS_JPEG, reason="needs the native engine")
needs_torchs_filters = pytest.mark.skipif(
    not engines.HAS_JPEG or not resize.filter_named("bilinear"), reason="torch resizes in floats"
)


OPTIONS = [
    {},
    {"size": {"shortest_edge": 33}, "crop_size": {"height": 30, "width": 21}},
    {"size": {"height": 20, "width": 37}, "do_center_crop": False, "resample": Image.BILINEAR},
    {"size": {"shortest_edge": 20}, "do_center_crop": False},
    {"size": {"shortest_edge": 20}, "do_center_crop": True, "crop_size": 25},
    {"size": {"shortest_edge": 20, "longest_edge": 25}, "do_center_crop": False},
    {"do_normalize": False},
    {"do_rescale": False, "image_mean": [1.0, 2.0, 3.0]},
    {"do_rescale": False, "do_normalize": False, "resample": Image.NEAREST},
    {"do_resize": False, "do_pad": True},
    {"image_std": [0.0, 1.0, 1.0]},
]


@needs_torchs_filters
@pytest.mark.parametrize("name", ["CLIP", "ViT", "ConvNext"])
@pytest.mark.slow
def test_a_processor_gives_its_own_result(name, monkeypatch):
    transformers = pytest.importorskip("transformers", minversion="5.4")
    processor = getattr(transformers, f"{name}ImageProcessor")()
    files = [encode(photo(*size), "JPEG") for size in [(61, 47), (30, 93), (224, 224), (3, 4)]]
    files += [encode(photo(50, 41).convert(mode), "PNG") for mode in ("L", "RGBA")]
    files += [encode(photo(50, 41), "PNG", transparency=(0, 0, 0))]
    choices = [*([data] for data in files), files[:3], []]

    def results(options):
        def one(chosen):
            images = [opened(data).convert("RGB") for data in chosen]
            result = processor(images, return_tensors="pt", **options)
            return type(result), described(dict(result))

        return [outcome(one, chosen) for chosen in choices]

    for options in OPTIONS:
        assert lazily(results, options) == results(options), options
    # With the base class's steps, nothing but one plan touches the pixels.
    lazily(lambda: processor(opened(files[0]).convert("RGB"), return_tensors="pt"))
    counts = count_kernels(monkeypatch, ["merge"])
    lazily(lambda: processor(opened(files[0]).convert("RGB"), return_tensors="pt"))
    assert counts["merge"] == (name == "ConvNext")
