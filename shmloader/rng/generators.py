"""Gives each sample its own randomness, whichever generator a user's code draws from."""

from __future__ import annotations

import ctypes
import functools
import pickle
import random
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from ..errors import warn
from .reachable import reachable
from .seeds import mix

# Seeding takes about 10 microseconds. Any further generators are seeded only when they are found.
_MOST_SEEDED = 256

_MT19937_STATE = ctypes.c_uint32 * 625  # the words, and the position in them


class _Handle(NamedTuple):
    """The functions that seed, save and restore one generator."""

    seed: Callable[[int], object]
    get_state: Callable[[], Any]
    set_state: Callable[[Any], object]


class UserGenerators:
    """The generators that a user's code may draw from: the global ones and the dataset's own."""

    def __init__(self, dataset: object) -> None:
        self._dataset = dataset
        self._python, self._numpy = _python_handle(random), _numpy_handle(np.random)
        self._seed_numpy = numpy_seeder()
        self._torch: _Handle | None = None
        self._private: dict[object, tuple[_Handle, int]] = {}  # each with the number of its seed
        self._known: set[object] = set()
        self._unseeded: list[tuple[_Handle, int]] = []  # those beyond _MOST_SEEDED, until `seed`
        self._gpus: list[_Handle] = []
        self._loads, self._next_search = 0, 1
        self._notice_torch()
        self._search()

    def notice_new(self) -> bool:
        """Look for generators that the last load has made. Returns True if there are any."""
        self._loads += 1
        found = not self._torch and "torch" in sys.modules and self._notice_torch()
        found |= bool(self._torch and not self._gpus and self._notice_gpus())
        if self._loads == self._next_search:  # a search takes milliseconds, so they get rarer
            self._next_search *= 4
            found |= self._search()
        return found

    def seed(self, seed: int) -> None:
        """Seed all the generators from one sample's seed."""
        # Each gets a different seed. Otherwise generators of one kind would give the same numbers.
        self._python.seed(seed)  # `set_sample_seed` would give the same numbers
        self._seed_numpy(mix(seed))
        for handle, number in self._private.values():
            handle.seed(mix(seed + number))
        while self._unseeded:
            handle, number = self._unseeded.pop()
            handle.seed(mix(seed + number))
        if self._torch:
            self._torch.seed(mix(seed - 1))
            for handle in self._gpus:
                handle.seed(mix(seed - 2))

    def states(self) -> list[bytes]:
        """Return values that change whenever a generator is seeded or used."""
        return [_comparable(handle.get_state()) for handle in self._all()]

    @contextmanager
    def preserved(self) -> Iterator[None]:
        """Restore the state of all the generators when the block ends."""
        self._notice_torch()
        self._notice_gpus()
        saved = [(handle, handle.get_state()) for handle in self._all()]
        try:
            yield
        finally:
            for handle, state in saved:
                handle.set_state(state)

    def _all(self) -> list[_Handle]:
        private = (handle for handle, _ in self._private.values())
        return [self._python, self._numpy, *private, *filter(None, [self._torch]), *self._gpus]

    def _notice_torch(self) -> bool:
        if self._torch is None and hasattr(sys.modules.get("torch"), "default_generator"):
            # torch.manual_seed is not used, because it is slow and reseeds CUDA too.
            self._torch = _torch_handle(sys.modules["torch"].default_generator)
            return True
        return False

    def _notice_gpus(self) -> bool:
        """Find CUDA's generators, if this process has begun to use a GPU."""
        cuda = sys.modules.get("torch.cuda")
        if self._torch and cuda and not self._gpus and cuda.is_initialized():
            self._gpus = list(map(_torch_handle, cuda.default_generators))
            return bool(self._gpus)
        return False

    def _search(self) -> bool:
        """Find the dataset's own generators. Returns True if any of them is new."""
        found = {
            value: handle
            for value in reachable(self._dataset, _private_handle)
            if (handle := _private_handle(value))
        }
        if found.keys() <= self._known:
            return False
        # Generators in one state get one seed. Users seed them alike to pair an image and a mask.
        numbers: dict[bytes, int] = {}
        numbered = [
            (value, (handle, numbers.setdefault(_comparable(handle.get_state()), number)))
            for number, (value, handle) in enumerate(found.items(), 1)
        ]
        self._private = dict(numbered[:_MOST_SEEDED])
        self._unseeded += [
            each for value, each in numbered[_MOST_SEEDED:] if value not in self._known
        ]
        self._known = set(found)
        if self._unseeded:
            warn(
                f"The dataset has over {_MOST_SEEDED} random generators. The others are seeded "
                "only once in each worker, so their draws depend on the workers, and a run cannot "
                "be repeated exactly. Let the dataset's parts share one generator."
            )
        return True


def _comparable(state: Any) -> bytes:
    return bytes(state.numpy()) if hasattr(state, "numpy") else pickle.dumps(state)


def _python_handle(generator: Any) -> _Handle:
    return _Handle(generator.seed, generator.getstate, generator.setstate)


def _numpy_handle(generator: Any) -> _Handle:
    return _Handle(
        functools.partial(_seed_numpy, generator),
        functools.partial(generator.get_state, legacy=False),
        generator.set_state,
    )


def _torch_handle(generator: Any) -> _Handle:
    # PyTorch's seeds fit an int64, and users make tensors of `initial_seed()`.
    return _Handle(
        lambda seed: generator.manual_seed(seed % 2**63), generator.get_state, generator.set_state
    )


def _spawning_handle(sequence: Any) -> _Handle:
    """Its seed changes only which children a SeedSequence spawns, and not its own numbers."""

    def set_count(count: int) -> None:
        sequence.__init__(**sequence.state | {"n_children_spawned": count % 2**31})

    return _Handle(set_count, lambda: sequence.n_children_spawned, set_count)


def _bits_handle(bits: Any) -> _Handle:
    sequence = getattr(bits, "seed_seq", None)
    spawning = _spawning_handle(sequence) if type(sequence) is np.random.SeedSequence else None

    def set_state(state: tuple[Any, int]) -> None:
        bits.state = state[0]
        if spawning:
            spawning.set_state(state[1])

    return _Handle(
        lambda seed: set_state((type(bits)(seed).state, seed)),
        lambda: (bits.state, spawning.get_state() if spawning else 0),
        set_state,
    )


def _private_handle(value: object) -> _Handle | None:
    """Return a handle if `value` is a generator that can be seeded, or else None."""
    kind = type(value)  # isinstance would run the code of proxies that fake __class__
    if issubclass(kind, random.Random) and not issubclass(kind, random.SystemRandom):
        return _python_handle(value)
    if issubclass(kind, np.random.RandomState):
        return _numpy_handle(value)
    if issubclass(kind, np.random.Generator | np.random.BitGenerator):
        return _bits_handle(getattr(value, "bit_generator", value))
    if kind is np.random.SeedSequence:
        return _spawning_handle(value)
    if kind is getattr(sys.modules.get("torch"), "Generator", None):
        return _torch_handle(value)
    return None


def _seed_numpy(generator: Any, seed: int) -> None:
    generator.seed([seed >> 32, seed & 0xFFFFFFFF])


def numpy_seeder() -> Callable[[int], None]:
    """Return a function that does `_seed_numpy` for `np.random`, but more quickly if it can.

    NumPy checks a list with several array operations, which makes a CIFAR sample with a crop and a
    flip take 20% longer. So C code writes the same words into the generator's state.
    """
    slowly = functools.partial(_seed_numpy, np.random)
    try:
        from ._seeding import reseed
    except ImportError:
        return slowly
    get_bits = np.random.get_bit_generator  # type: ignore[attr-defined]
    bits = get_bits()
    if type(bits) is not np.random.MT19937:
        return slowly
    state, mark = memoryview(_MT19937_STATE.from_address(bits.ctypes.state_address)), bytearray(8)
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
