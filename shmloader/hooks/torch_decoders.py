"""Brings the native decoders and the cache to `torchvision.io` and torchcodec's image decoders.

The hooks replace the operators that the public functions call. So those functions still check
their arguments, read the file and give their warnings, under whatever name a script has for them.
"""

from __future__ import annotations

import functools
import json
import sys
from typing import Any

import numpy as np

from ..cache.pixels import Record
from ..storage import opens
from . import decoders, tensors
from .decoders import AS_STORED, Decoder, Request
from .patches import Function, Library, Patch

_TORCHVISION, _TORCHCODEC = "torchvision.io.image", "torchcodec.decoders._image_decoders"

_UNCHANGED, _GRAY, _RGB = 0, 1, 3  # the values of ImageReadMode
_CHANNELS = {_UNCHANGED: AS_STORED, _GRAY: 1, _RGB: 3}
# The formats that each operator may decode natively. The cache serves the others too.
_FORMATS = {
    "decode_image": ("JPEG", "PNG"),
    "decode_jpeg": ("JPEG",),
    "decode_png": ("PNG",),
    "decode_webp": (),
    "decode_gif": (),
}


class _Decoder(Decoder):
    def __init__(self, package: str, name: str, operator: Any, options: tuple[int, ...]) -> None:
        """`options` are the operator's arguments after the file. The first is the mode."""
        self._operator, self._options = operator, options
        request = None
        if _FORMATS[name] and options and options[0] in _CHANNELS:
            applies_orientation = package == "torchcodec" or any(options[1:])
            request = Request(_CHANNELS[options[0]], applies_orientation, formats=_FORMATS[name])
        version = getattr(sys.modules[package], "__version__", None)
        super().__init__(f"{package} {version} {name} {options}", request)

    def decode_by_library(self, data: bytes) -> Any:
        torch = sys.modules["torch"]
        return self._operator(torch.frombuffer(bytearray(data), dtype=torch.uint8), *self._options)

    def empty(self, height: int, width: int, channels: int) -> tuple[Any, Any]:
        torch = sys.modules["torch"]
        pixels = torch.empty((height, width, channels), dtype=torch.uint8, device="cpu")
        return pixels.permute(2, 0, 1), _memory_of(pixels)

    def record_of(self, result: Any) -> Record | None:
        """The strides are kept too, because those of a turned image depend on the turn."""
        if type(result) is not sys.modules["torch"].Tensor:
            return None
        storage = result.untyped_storage()
        if storage.nbytes() != result.nbytes:
            return None
        dtype = str(result.dtype).removeprefix("torch.")
        layout = dtype, result.shape, result.stride(), storage.resizable()
        return Record(np.asarray(_memory_of(result)), json.dumps(layout).encode())

    def result_of(self, record: Record) -> Any:
        torch = sys.modules["torch"]
        dtype, shape, strides, is_resizable = json.loads(bytes(record.info))
        result = torch.empty_strided(shape, strides, dtype=getattr(torch, dtype), device="cpu")
        _memory_of(result)[:] = record.array.data
        if not is_resizable:  # as with WebP; this call has that effect
            result.numpy()
        return result

    def size_of(self, result: Any) -> tuple[int, int]:
        return result.shape[-1], result.shape[-2]


_decoder = functools.lru_cache(64)(_Decoder)


def _memory_of(tensor: Any) -> memoryview:
    return tensors.memory_of(tensor, (tensor.nbytes,)).data


def _read(data: Any) -> memoryview | None:
    """Return the bytes of a file, or None if the operator may refuse them or is being traced."""
    torch = sys.modules["torch"]
    if type(data) is not torch.Tensor or data.dtype != torch.uint8 or torch.jit.is_tracing():
        return None
    is_vector = data.is_cpu and data.layout == torch.strided and data.ndim == 1 and data.numel()
    return _memory_of(data) if is_vector and data.is_contiguous() else None


def _patch(package: str, owner: Any, attribute: str) -> Patch:
    operator, name = getattr(owner, attribute), attribute.lstrip("_")

    def call(_: Any, /, *arguments: Any, **keywords: Any) -> Any:
        if decoders.steps_aside():
            return operator(*arguments, **keywords)
        by_library = functools.partial(operator, *arguments, **keywords)
        options = arguments[1:]
        if keywords or not arguments or not all(type(each) in (int, bool) for each in options):
            return by_library()
        read = functools.partial(_read, arguments[0])
        return _decoder(package, name, operator, options).answer(read, by_library)

    return _operator_patch(owner, attribute, call)


def _read_file_patch(owner: Any) -> Patch:
    operator = owner.read_file

    def call(_: Any, /, *arguments: Any, **keywords: Any) -> Any:
        opens.note(arguments[0] if arguments else None)
        return operator(*arguments, **keywords)

    return _operator_patch(owner, "read_file", call)


def _operator_patch(owner: Any, attribute: str, call: Function) -> Patch:
    # TorchScript knows an operator by its class, so the hook is a copy with a subclass of that.
    kind = type(operator := getattr(owner, attribute))
    hook: Any = object.__new__(type(kind.__name__, (kind,), {"__call__": call}))
    vars(hook).update(vars(operator), _unhooked=operator)
    return Patch(owner, attribute, operator, hook)


def _library(package: str, module: str, title: str, prefix: str) -> Library:
    """`prefix` comes before the operators' names in the namespace where the library finds them."""

    def owner() -> Any:
        is_torchvision = package == "torchvision"
        return sys.modules["torch"].ops.image if is_torchvision else sys.modules[module]

    def operators() -> dict[str, Any]:
        found = {name: getattr(owner(), prefix + name, None) for name in _FORMATS}
        found = {name: getattr(each, "_unhooked", each) for name, each in found.items()}
        return {name: each for name, each in found.items() if _is_operator(each)}

    def why_unfit() -> str | None:
        return None if "decode_jpeg" in operators() else "its decoders are missing or replaced"

    def make_patches() -> list[Patch]:
        reads = (
            [_read_file_patch(owner())] if _is_operator(getattr(owner(), "read_file", 0)) else []
        )
        return [*reads, *(_patch(package, owner(), prefix + name) for name in operators())]

    def explain() -> str:
        if reason := why_unfit():
            return f"{title}: runs as it is, since {reason}."
        jpeg = _decoder(package, "decode_jpeg", operators()["decode_jpeg"], (_RGB,))
        options = (_RGB, 0)  # no turn for torchvision, and uint8 for torchcodec
        png = _decoder(package, "decode_png", operators().get("decode_png"), options)
        return decoders.explain(title, jpeg, png)

    return Library(
        module, why_unfit, make_patches, lambda: [owner()], serves_cache_too=True, explain=explain
    )


def _is_operator(value: object) -> bool:
    return type(value).__name__ in ("OpOverload", "OpOverloadPacket")


LIBRARIES = (
    _library("torchvision", _TORCHVISION, "torchvision.io", prefix=""),
    _library("torchcodec", _TORCHCODEC, "torchcodec", prefix="_"),
)
