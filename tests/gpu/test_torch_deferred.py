"""A deferred tensor gives what an ordinary one does, whatever is done with it."""

import copy
import io
import pickle
import weakref
from contextlib import nullcontext

import numpy as np
import pytest
from PIL import Image
from support import MEAN, STD, encode, photo
from torch_support import assert_same, torch
from torchvision import transforms, tv_tensors
from torchvision.transforms import v2

from shmloader.hooks.registry import Hooks
from shmloader.torch.batches import deferred

FILE = encode(photo(24, 20), "JPEG")
STEPS = {
    "v1": transforms.Compose([transforms.Resize((6, 8)), transforms.ToTensor()]),
    "v2": v2.Compose([v2.Resize((6, 8)), v2.ToImage(), v2.ToDtype(torch.float32, scale=True)]),
}


def saved(x):
    torch.save(x, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def changed_through_a_view(x):
    x[0].zero_()
    return x


def changed_through_numpy(x):
    x.numpy()[1] = 2
    return x


def changed_after_stacking(x):
    stack = torch.stack([x, x])
    x.add_(1)
    return stack + 0, x


def with_an_attribute(x):
    x.origin = "kept"
    return x + 1, x.origin


def with_a_weak_reference(x):
    reference = weakref.ref(x)
    x.mul_(2)
    return reference() + x


def given_as_data(x):
    other = torch.zeros(1)
    other.data = x
    return other + 0, other.data


class Rows(list):
    pass


USES = [
    *(saved, changed_through_a_view, changed_through_numpy, changed_after_stacking),
    *(with_an_attribute, with_a_weak_reference, copy.copy, copy.deepcopy, repr, np.asarray, list),
    given_as_data,
    lambda x: pickle.loads(pickle.dumps(x)),
    lambda x: (x.shape, x.size(1), x.stride(), len(x), x.dtype, x.device, x.is_contiguous()),
    lambda x: (isinstance(x, torch.Tensor), isinstance(x, tv_tensors.Image)),
    lambda x: (x.unsqueeze_(0).shape, x.shape, x),
    lambda x: (x.t_ is not None, x.requires_grad_().requires_grad),
    lambda x: (x.add_(1) is x, x.float() is x, x.half(), x.to(torch.float64)),
    lambda x: (1 - x, x @ x.mT, x > 0.5, x.tolist(), float(x.sum())),
    lambda x: (torch.cat(Rows([x, x])), torch.stack((x, x), 1), torch.stack(tensors=[x, x + 1])),
    lambda x: torch.stack([x, x]).contiguous().float().flip(0),
    lambda x: torch.utils.data.default_collate([{"image": x}] * 2)["image"] + 0,
    lambda x: torch.add(torch.ones(()), other=x, out=torch.empty(0)),
    lambda x: torch.zeros(2, 3, 6, 8).index_put_((torch.tensor(1),), x),
    lambda x: (torch.as_tensor(x), torch.from_dlpack(x), torch.nn.Parameter(x.data)),
    lambda x: torch.zeros(3, 6, 8).copy_(x),
    lambda x: x.as_subclass(torch.Tensor),
    lambda x: tv_tensors.Image(x),
    lambda x: torch.nn.functional.interpolate(x[None], 3),
    lambda x: transforms.functional.normalize(x, MEAN, STD) + 0,
    lambda x: transforms.functional.normalize(x, MEAN, STD, inplace=True) is x,
    lambda x: np.asarray(transforms.functional.to_pil_image(x)),
    v2.RandomErasing(1),
    v2.Compose([v2.RandomHorizontalFlip(1), v2.Normalize(MEAN, STD)]),
]


def result(steps, use, defer):
    def sample():
        tensor = steps(Image.open(io.BytesIO(FILE)).convert("RGB"))
        assert isinstance(tensor, deferred.DeferredTensor) == bool(defer)
        return use(tensor)

    torch.manual_seed(0)
    with deferred.deferring() if defer else nullcontext(), (hooks := Hooks()).installed():
        return hooks.call(sample)


@pytest.mark.parametrize("steps", STEPS)
@pytest.mark.parametrize("use", USES)
def test_any_use_gives_the_ordinary_result(steps, use):
    assert_same(result(STEPS[steps], use, True), result(STEPS[steps], use, False))


def test_a_bad_argument_raises_as_usual():
    with pytest.raises(ValueError, match="std"):
        result(STEPS["v1"], lambda x: transforms.functional.normalize(x, [0], [0]), True)


def test_later_changes_of_the_image_do_not_reach_its_tensor():
    def sample():
        tensor = STEPS["v1"](image)
        image.paste((0, 0, 0), (0, 0, 400, 400))
        return tensor + 0

    expected = STEPS["v1"](image := photo(400, 400))
    with deferred.deferring(), (hooks := Hooks()).installed():
        STEPS["v1"](image)
        assert_same(hooks.call(sample), expected)
