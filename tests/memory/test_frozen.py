import pickle
import random
from contextlib import closing

import numpy as np
import pytest

from shmloader.memory.frozen import FrozenBuilder, descriptor_of, freeze


@pytest.mark.parametrize("parts", [0, 3, 40])
def test_an_array_that_is_built_from_parts_is_shared_once_it_is_large(parts):
    rng = random.Random(parts)
    data = [rng.randbytes(8 * rng.randrange(20_000)) for _ in range(parts)]
    with closing(FrozenBuilder()) as builder:
        for part in data:
            builder.append(part)
        array = builder.array(np.int64)
    assert array.tobytes() == b"".join(data) and freeze(array) is array
    assert (descriptor_of(pickle.PickleBuffer(array)) is not None) == (parts == 40)
