"""Runs numbered cases. Besides the sanitizers' findings, any wrong pixel is one."""

from __future__ import annotations

import random
import sys
import warnings
from collections import Counter
from pathlib import Path

import numpy as np
from PIL import Image

from shmloader import ImageError, decode_image
from shmloader import transforms as T
from shmloader.imaging import context, engines, native
from shmloader.imaging.plan import SUPPORT
from shmloader.transforms.compose import Transform

from .entry_point_cases import check_entry_points
from .file_cases import check_read_many
from .inflate_cases import check_inflate
from .kernel_cases import check_blur, check_kernels, check_render_with_table
from .lazy_cases import check_lazy, check_look_up
from .mutations import damaged_jpeg, damaged_png
from .packet_cases import check_packet
from .run_cases import check_run


def random_steps(rng: random.Random) -> T.Compose:
    size, resample = (rng.randint(1, 50), rng.randint(1, 50)), rng.choice(list(SUPPORT))
    steps = [
        T.RandomResizedCrop(size, (0.01, 1), (0.1, 10), resample),
        T.Resize(size[::-1], resample),
        T.CenterCrop(rng.randint(1, 20)),
        T.RandomHorizontalFlip(),
        T.RandomVerticalFlip(),
    ]
    to_tensor = T.ToTensor(rng.choice(["float32", "float16"]), channels_last=rng.random() < 0.5)
    endings: list[list[Transform]] = [[], [T.PILToTensor()], [to_tensor, T.Normalize(0.4, 0.2)]]
    return T.Compose([*rng.sample(steps, rng.randint(1, 4)), *rng.choice(endings)])


def result(data: bytes, steps: T.Compose | None, seed: int, *, natively: bool) -> bytes | None:
    random.seed(seed)
    try:
        # An array's buffer ends where the file does; bytes would forgive a read one past it.
        exact = np.frombuffer(data, np.uint8).copy()
        with context.changed(is_native=natively):
            return bytes(decode_image(exact.data, steps).tobytes())
    except ImageError:
        return None


def run_case(number: int) -> str:
    rng = random.Random(number)
    data = rng.choice([damaged_jpeg, damaged_png])(rng)
    engines.simd = rng.random() < 0.7
    steps = random_steps(rng)
    ours, expected = (result(data, None, number, natively=n) for n in (True, False))
    assert ours == expected, "the whole image differs from Pillow's"
    ours, expected = (result(data, steps, number, natively=n) for n in (True, False))
    # Damage below a JPEG's crop may pass unnoticed.
    assert ours == expected or (expected is None and data[0] == 0xFF), "a crop differs"
    check_run(data, steps, number)
    check_packet(data, rng)
    postponed = check_lazy(data, rng)
    check_entry_points(data, rng)
    check_look_up(rng)
    if rng.random() < 0.3:
        check_inflate(rng)
    check_kernels(rng)
    if number % 16 == 0:  # files are slow to make
        check_read_many(rng)
        check_blur(rng)
    check_render_with_table(rng)
    if postponed:
        return "postponed"
    if expected is None:
        return "refused"
    file = native.recognise(data, False)
    natively = file and file.decode((0, 0, file.width, file.height)) is not None
    return "decoded natively" if natively else "decoded by Pillow"


def main() -> None:
    assert engines.HAS_JPEG and b"__asan_" in Path(engines.kernels.__file__).read_bytes()
    Image.MAX_IMAGE_PIXELS = 100_000  # damaged headers claim huge sizes, which only cost time
    warnings.simplefilter("ignore")
    outcomes: Counter[str] = Counter()
    for number in range(*map(int, sys.argv[1:])):
        try:
            outcomes[run_case(number)] += 1
        except Exception as error:
            outcomes["FINDING"] += 1
            print(f"Case {number}: {error!r}", file=sys.stderr)
    print(", ".join(f"{count} {outcome}" for outcome, count in outcomes.most_common()))
    sys.exit("FINDING" in outcomes)


if __name__ == "__main__":
    main()
