"""Turns packets into a tensor on a device, and chooses whether the CPU or the GPU decodes."""

from __future__ import annotations

import io
import threading
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image

from ..errors import warn
from ..hooks.tensors import Table
from ..imaging import engines, packets
from ..imaging.jpeg import Jpeg
from ..imaging.packets import HEADER_BYTES, Header
from ..imaging.plan import INTERLEAVED
from ..imaging.planned import PlannedImage
from ..memory.ring import aligned
from .batches.packed import PackedImages

Upload = Callable[[Any], Any]  # gives a CPU tensor's copy on the device

_LONGEST_GAP = 512 << 10  # bytes; sending them costs less than another copy does
_CONVERTED_AT_ONCE = 1 << 25  # values, each of which needs an index of four bytes

_WINDOW = 0.5  # seconds
_WAITING = 0.05  # a loop that waits for more than this share of a window lacks data
_FIRST_STAY, _LONGEST_STAY = 8, 512  # windows


class WaitRule:
    """Decides for render="auto" whether the GPU should decode. It reads no clock.

    Only a try shows whether the CPU would keep up again. Each try that fails makes the next rarer.
    """

    def __init__(self) -> None:
        self.wants_gpu = False
        self._waited = self._elapsed = 0.0
        self._stay, self._left = _FIRST_STAY, 0

    def note(self, waited: float, elapsed: float) -> None:
        """Record the seconds of one step of the loop, and how many of them it waited."""
        self._waited += waited
        self._elapsed += elapsed
        if self._elapsed < _WINDOW:
            return
        lacks_data, self._waited, self._elapsed = self._waited > _WAITING * self._elapsed, 0.0, 0.0
        if lacks_data and not self.wants_gpu:
            self.wants_gpu, self._left = True, self._stay
            self._stay = min(_LONGEST_STAY, 2 * self._stay)
        elif self.wants_gpu and not lacks_data:
            self._left -= 1
            self.wants_gpu = self._left > 0


class Renderer:
    """Renders one loader's batches. It outlives an epoch."""

    def __init__(self, mode: str) -> None:
        """`mode` is the value of `render`."""
        self._mode = mode
        self._rule = WaitRule()
        self._kernels: Any = None  # the module, once it has been imported
        self._compiling: threading.Thread | None = None
        self._is_checked = False
        self._failure: str | None = None  # why the GPU is no longer used
        self._has_warned = False
        if mode == "gpu":
            self._import_kernels()

    @property
    def span(self) -> int:
        """What the workers need in order to pack JPEGs, or 0 if they are to decode them."""
        is_compiled = self._compiling and not self._compiling.is_alive()
        is_wanted = self._mode == "gpu" or (self._rule.wants_gpu and is_compiled)
        return self._kernels.SPAN if is_wanted and not self._failure else 0

    def note_step(self, waited: float, elapsed: float, device: Any) -> None:
        """Learn how long the loop has waited for a batch."""
        if self._mode == "auto":
            self._rule.note(waited, elapsed)
            if self._rule.wants_gpu and not (self._compiling or self._failure):
                self._import_kernels()  # not in the thread, as a fork could inherit a module's lock
                self._compiling = threading.Thread(None, self._compile, "shmloader-jit", [device])
                self._compiling.start()

    def warn_of_failure(self) -> None:
        if self._failure and not self._has_warned:
            self._has_warned = True
            warn(f"The CPU decodes this loader's images from now on, since {self._failure}.")

    def render(self, images: PackedImages, upload: Upload) -> tuple[Any, int]:
        """Return the tensor, and the number of images that the GPU has decoded."""
        headers, (width, height) = images.headers(), images.size
        each = Header._make(headers.T)
        data, starts = _uploaded(images, each.bytes, upload)
        levels = data.new_empty((len(starts), height, width, 3))
        (jpegs,), (others,) = np.nonzero(each.is_jpeg), np.nonzero(each.is_jpeg == 0)
        if len(others):
            rows = upload(torch.from_numpy(others))
            levels[rows] = _pixels_at(data, starts[others], levels, upload)

        def on_cpu(row: int) -> Any:
            packet = images.data[images.starts[row] :][: each.bytes[row]]
            return torch.from_numpy(packets.pixels_of(packet))

        left = self._decode(data, headers, starts, levels, on_cpu) if len(jpegs) else []
        for row in left:
            levels[row] = upload(on_cpu(row))
        return _converted(levels, images.table, upload), len(jpegs) - len(left)

    def _decode(
        self,
        data: Any,
        headers: NDArray[Any],
        starts: NDArray[Any],
        levels: Any,
        on_cpu: Callable[[int], Any],
    ) -> list[int]:
        """Run the kernels, and return the rows that the CPU must still render."""
        jpegs: list[int] = np.flatnonzero(Header._make(headers.T).is_jpeg).tolist()
        if self._failure:
            return jpegs
        try:
            failed: list[int] = self._kernels.decode(data, headers, starts, levels)
        except Exception as error:  # it may be a compiler's, or a lack of memory
            self._fail(error)
            return jpegs
        if not self._is_checked and (done := set(jpegs) - set(failed)):
            self._is_checked = True
            if _differs(levels, done, on_cpu):
                self._failure = "the GPU's pixels differ from the CPU's"
                return jpegs
        return failed

    def _import_kernels(self) -> None:
        try:
            if not engines.HAS_JPEG:
                raise ImportError("the native engine is not built")
            from .gpu import launch
        except Exception as error:
            self._fail(error)
        else:
            self._kernels = launch

    def _fail(self, error: Exception) -> None:
        last_line = str(error).strip().rpartition("\n")[2]
        reason = f"the GPU's kernels cannot run ({type(error).__name__}: {last_line})"
        self._failure = self._failure or reason

    def _compile(self, device: Any) -> None:
        """Render one small image. The first real batch is still checked."""
        try:
            if device.type == "cuda":
                torch.cuda.set_device(device)
            self.render(_small_batch(self._kernels.SPAN), lambda tensor: tensor.to(device))
        except Exception as error:
            self._fail(error)
        self._is_checked = False


def _differs(levels: Any, rows: set[int], on_cpu: Callable[[int], Any]) -> bool:
    found = levels.cpu()
    return not all(torch.equal(found[row], on_cpu(row)) for row in rows)


def _small_batch(span: int) -> PackedImages:
    Image.linear_gradient("L").resize((16, 16)).convert("RGB").save(file := io.BytesIO(), "JPEG")
    image = PlannedImage(Jpeg(file.getvalue(), 16, 16, orientation=1))
    return PackedImages.of([image], Table.of(INTERLEAVED), span)


def _uploaded(images: PackedImages, lengths: NDArray[Any], upload: Upload) -> tuple[Any, Any]:
    """Return the packets in one tensor on the device, and where each starts there."""
    starts, data = images.starts, torch.from_numpy(images.data)
    if not len(starts):
        return upload(data[:0]), starts
    stops = starts + lengths + -lengths % aligned(1)
    gaps = starts - np.append(0, stops[:-1])
    is_first = np.append(True, gaps[1:] > _LONGEST_GAP)  # of a piece that is sent at once
    spans = zip(starts[is_first].tolist(), stops[np.roll(is_first, -1)].tolist(), strict=True)
    pieces = [upload(data[start:stop]) for start, stop in spans]
    return torch.cat(pieces) if pieces[1:] else pieces[0], starts - (gaps * is_first).cumsum()


def _pixels_at(data: Any, starts: NDArray[Any], levels: Any, upload: Upload) -> Any:
    """Return the pixels of the packets that start there, in the shape of some rows of `levels`."""
    line, length = aligned(1), levels.shape[1:].numel()
    firsts = upload(torch.from_numpy((starts + HEADER_BYTES) // line))
    lines = firsts[:, None] + upload(torch.arange(aligned(length) // line, device="cpu"))
    return data.view(-1, line)[lines].flatten(1)[:, :length].unflatten(1, levels.shape[1:])


def _converted(levels: Any, table: Table, upload: Upload) -> Any:
    """Look each level up. A table gives the CPU's values, whichever way the device rounds."""
    firsts = torch.tensor([0, 256, 512], dtype=torch.int32, device="cpu")
    if table.planes:
        levels, firsts = levels.permute(0, 3, 1, 2), firsts[:, None, None]
    if table.entries == Table.of(INTERLEAVED).entries:
        return levels.contiguous()
    entries, firsts = upload(table.values().view(-1)), upload(firsts)
    out = levels.new_empty(levels.shape, dtype=table.dtype)
    rows = max(1, _CONVERTED_AT_ONCE // levels.shape[1:].numel())
    for some, part in zip(levels.split(rows), out.split(rows), strict=True):
        indices = torch.add(some, firsts, out=firsts.new_empty(some.shape))
        torch.index_select(entries, 0, indices.view(-1), out=part.view(-1))
    return out
