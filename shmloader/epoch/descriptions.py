"""The texts of `explain()` and `repr()`, which the core loaders and the drop-in share."""

from __future__ import annotations

import inspect
import reprlib
from collections.abc import Iterator, Mapping
from typing import Any

from ..datasets.source import ImageSource, SampleSource, SplitSource
from ..diagnostics.names import name_of
from ..imaging import engines
from ..imaging.lazy import hooks
from ..options import Options
from ..transforms import Compose, Normalize, ToTensor
from ..transforms.compose import Container, Step, Transform, is_builtin, output_of, split_fixed

# What a step is given.
_IMAGE, _PLANNED_FLOATS, _ARRAY, _UNKNOWN = range(4)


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
    why_not_lazy = hooks.why_off() if options.native else "native=False"
    steps = list(_StepLines(why_not, why_not_lazy).of(source.transforms[0], depth=1))
    return [*lines, "Transform:", *steps] if steps else lines


class _StepLines:
    """Follows a value through a transform, to say how each step runs."""

    def __init__(self, why_not_native: str | None, why_not_lazy: str | None) -> None:
        self._why_not_native, self._why_not_lazy = why_not_native, why_not_lazy
        self._given = _IMAGE

    def of(self, step: Transform | None, depth: int) -> Iterator[str]:
        if type(step) is Compose:
            for inner in step.transforms:
                yield from self.of(inner, depth)
        elif isinstance(step, Container) and type(step).__call__ is Step.__call__:
            yield f"{'  ' * depth}{name_of(step)}:"
            before, results = self._given, set()
            for inner in step.transforms:
                # Those of RandomApply follow each other. All others start from the same value.
                self._given = self._given if isinstance(step, Compose) else before
                yield from self.of(inner, depth + 1)
                results.add(self._given)
            self._given = max(results, default=before)
        elif step is not None:
            yield f"{'  ' * depth}{name_of(step)}: {self._follow(step)}"

    def _follow(self, step: Transform) -> str:
        given = self._given
        if not isinstance(step, Step) or not is_builtin(step):
            self._given = _UNKNOWN
            return "runs as it is: it is not a built-in step"
        if given == _ARRAY or (given == _PLANNED_FLOATS and not isinstance(step, Normalize)):
            self._given = _ARRAY
            return "not native: it is given an array"
        if isinstance(step, ToTensor):
            self._given = _UNKNOWN if given == _UNKNOWN else _PLANNED_FLOATS
        elif output_of(step).dtype:
            self._given = _ARRAY
        if reason := self._why_not_native or (self._why_not_lazy if step._calls_pillow else None):
            return f"not native, since {reason}"
        if given == _UNKNOWN:
            return "native, if the step before leaves an RGB image or a native result"
        return "native"


def pillow_lines(options: Options) -> list[str]:
    """Say whether the Pillow and torchvision calls in a user's code run natively."""
    return hooks.explain() if options.native else ["Pillow: runs as it is, since native=False."]


def cache_line(source: SampleSource | None, options: Options) -> str:
    """Say what the cache keeps. `source` is None for a dataset that is only indexed."""
    if not options.has_cache:
        return "Cache: none."
    if isinstance(source, ImageSource):
        fixed = [split_fixed(transform)[0].transforms for transform in source.transforms]
        names = ", ".join(dict.fromkeys(name_of(step) for steps in fixed for step in steps))
        what = f"each image as it is after {names}" if names else "each decoded image at full size"
    elif options.native:
        what = "the images that the dataset decodes with Pillow or OpenCV"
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
