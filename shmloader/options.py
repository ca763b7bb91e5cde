"""A loader's options, checked once."""

from __future__ import annotations

from dataclasses import dataclass

from .checks import flag, one_of, whole_number


@dataclass(frozen=True)
class Options:
    batch_size: int
    shuffle: bool
    drop_last: bool
    seed: int
    n_readers: int | None = None
    n_decoders: int | None = None
    read_slots: int | None = None
    batch_slots: int | None = None
    persistent_workers: bool = False
    multiprocessing_context: str | None = None

    def __post_init__(self) -> None:
        checked: dict[str, object] = {
            "batch_size": whole_number("batch_size", self.batch_size),
            "seed": whole_number("seed", self.seed, least=None),
        }
        for name in ("shuffle", "drop_last", "persistent_workers"):
            checked[name] = flag(name, getattr(self, name))
        for name in ("n_readers", "n_decoders", "read_slots", "batch_slots"):
            if (value := getattr(self, name)) is not None:
                checked[name] = whole_number(name, value)
        one_of("multiprocessing_context", self.multiprocessing_context, (None, "spawn", "fork"))
        vars(self).update(checked)  # NumPy's integers become Python's, which never overflow
