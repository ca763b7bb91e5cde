"""The texts of `explain()` and `repr()`, which the core loaders and the drop-in share."""

from __future__ import annotations

import inspect
import reprlib
from collections.abc import Mapping
from typing import Any

from ..datasets.source import ImageSource, SampleSource, SplitSource
from ..diagnostics.names import name_of
from ..hooks import registry
from ..imaging import engines
from ..imaging.program import Program
from ..options import Options
from ..transforms.compose import compiled, split_fixed


def explain(source: SampleSource, options: Options) -> str:
    """Return the text of a core loader's `explain()`."""
    lines = dataset_lines(source, options)
    if source.traits.runs_user_code and source.engine != "pillow":
        lines += pillow_lines(options)
    return "\n".join([*lines, cache_line(source, options)])


def dataset_lines(source: SampleSource, options: Options) -> list[str]:
    """Say what decodes the files of a source from `source_for`, and how each step runs."""
    name = type(source.dataset).__name__
    if not isinstance(source, ImageSource):
        methods = "read and decode" if isinstance(source, SplitSource) else "__getitem__"
        return [f"Dataset: {name} runs as it is, through its {methods}."]
    mode, why_not = source.dataset._mode, None
    if source.engine == "pillow":
        why_not = 'engine="pillow"' if engines.HAS_KERNELS else "the native engine is not built"
    elif mode != "RGB":
        why_not = f'mode="{mode}"'
    if why_not:
        lines = [f"Dataset: {name}, decoded by Pillow, since {why_not}."]
    else:
        formats = "JPEG and 8-bit PNG" if engines.HAS_JPEG else "8-bit PNG"
        lines = [f"Dataset: {name}. {formats} files are decoded natively, and others by Pillow."]
    why_not_lazy = registry.why_off() if options.native else "native=False"
    steps = step_lines(compiled(source.transforms[0]), why_not, why_not_lazy)
    return [*lines, *steps] if source.transforms[0] else lines


def step_lines(
    program: Program, why_not_native: str | None = None, why_not_lazy: str | None = None
) -> list[str]:
    """Say how each step of a program runs."""
    lines = ["Transform:"]
    for line in program.lines:
        reason = why_not_native or (why_not_lazy if line.calls_pillow else None)
        how = f"not native, since {reason}" if reason and line.is_native else line.how
        lines.append(f"  {line.name}: {how}".rstrip())
    return lines


def pillow_lines(options: Options) -> list[str]:
    """Say whether the Pillow and torchvision calls in a user's code run natively."""
    return registry.explain() if options.native else ["Pillow: runs as it is, since native=False."]


def cache_line(source: SampleSource | None, options: Options) -> str:
    """Say what the cache keeps. `source` is None for a dataset that is only indexed."""
    if not options.has_cache:
        return "Cache: none."
    if isinstance(source, ImageSource):
        fixed = [compiled(split_fixed(transform)[0]) for transform in source.transforms]
        names = ", ".join(dict.fromkeys(line.name for program in fixed for line in program.lines))
        what = f"each image as it is after {names}" if names else "each decoded image at full size"
    elif options.native:
        what = "the images that the dataset decodes with Pillow, OpenCV, torchvision or torchcodec"
    else:
        what = "no images, since native=False"
    size = (
        f"up to {int(options.cache) / 1e6:g} MB" if options.cache else "up to half the free space"
    )
    return f"Cache: it keeps {what}, in {options.cache_dir or 'memory'} ({size})."


class _ShortRepr(reprlib.Repr):
    """Gives one line, and never goes through all items of a long list or an array."""

    def __init__(self) -> None:
        super().__init__()
        self.maxlevel, self.maxstring, self.maxother = 2, 200, 1000

    def repr_instance(self, x: Any, level: int) -> str:
        if hasattr(type(x), "__array__") and hasattr(x, "shape") and len(x.shape):
            return f"<{type(x).__name__} of shape {tuple(x.shape)}>"
        if isinstance(x, list) and type(x).__repr__ is list.__repr__:
            return self.repr_list(x, level)
        if inspect.isroutine(x):
            return name_of(x)
        return " ".join(line.strip() for line in super().repr_instance(x, level).splitlines())


def loader_repr(loader: object, dataset: Any, values: Mapping[str, Any]) -> str:
    """Return the call that makes a loader, with those `values` that are not the defaults."""
    # A user's subclass may take other arguments.
    ours = next(kind for kind in type(loader).__mro__ if kind.__module__.startswith("shmloader."))
    short = _ShortRepr().repr
    arguments = [short(dataset)]
    for name, parameter in inspect.signature(vars(ours)["__init__"]).parameters.items():
        value, default = values.get(name, parameter.default), parameter.default
        is_plain = isinstance(value, int | float | str)  # an array has no answer to `==`
        if value is not default and not (is_plain and value == default):
            arguments.append(f"{name}={short(value)}")
    return f"{type(loader).__name__}({', '.join(arguments)})"
