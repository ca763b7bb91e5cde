"""Seeds NumPy's RandomState generators, including the global one, with 64 bits."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable
from typing import Any

import numpy as np

_STATE = ctypes.c_uint32 * 625  # the words, and the position in them


def seed_state(generator: Any, seed: int) -> None:
    generator.seed([seed >> 32, seed & 0xFFFFFFFF])


def global_seeder() -> Callable[[int], None]:
    """Return a function that does `seed_state` for `np.random`, but more quickly if it can.

    NumPy checks a list with several array operations, which costs more than the rest of a sample's
    overhead. So C code writes the same words into the generator's state.
    """
    slowly = functools.partial(seed_state, np.random)
    try:
        from ._seeding import reseed
    except ImportError:
        return slowly
    get_bits = np.random.get_bit_generator  # type: ignore[attr-defined]
    bits = get_bits()
    if type(bits) is not np.random.MT19937:
        return slowly
    state, mark = memoryview(_STATE.from_address(bits.ctypes.state_address)), bytearray(8)
    expected = bits.state["state"]  # the layout is not documented
    if bytes(state) != expected["key"].tobytes() + np.int32(expected["pos"]).tobytes():
        return slowly

    def seed(seed: int) -> None:
        if get_bits() is not bits:
            slowly(seed)
        elif reseed(state, mark, seed):  # it was used, so it may have stored a Gaussian number
            np.random.seed(0)
            reseed(state, mark, seed)

    return seed
