"""Pickles a job for a fresh interpreter, and loads it there."""

from __future__ import annotations

import io
import pickle
import traceback
from typing import Any, NamedTuple

from ...errors import DatasetError
from ...imaging.settings import PillowSettings
from ...memory import frozen
from ..job import Job


class PickledJob(NamedTuple):
    """A pickled job, and the descriptors that are needed to load it."""

    pickled: bytes
    fds: dict[int, int]  # of the frozen arrays in it, which the child inherits, with their lengths


class ByValue:
    """It is pickled as its value, but by cloudpickle, which copies lambdas and local classes."""

    def __init__(self, value: object) -> None:
        self._value = value

    def __reduce__(self) -> tuple[Any, ...]:
        from .forking_pickler import CloudForkingPickler  # slow to import

        CloudForkingPickler(stream := io.BytesIO()).dump(self._value)
        return pickle.loads, (stream.getvalue(),)


def dump_job(job: Job) -> PickledJob:
    """Pickle a job, with the settings of Pillow and fsspec. Frozen arrays are not copied."""
    import cloudpickle  # slow to import, and a worker needs it only for a user's code

    fds: dict[int, int] = {}

    def must_be_copied(buffer: pickle.PickleBuffer) -> bool:
        if (fd := frozen.descriptor_of(buffer)) is None or fd in fds:
            return True
        fds[fd] = buffer.raw().nbytes
        return False

    settings = PillowSettings(), job.source.protocols
    try:
        return PickledJob(cloudpickle.dumps((job, settings), 5, must_be_copied), fds)
    except Exception as error:
        part = _unpicklable_part(job.source.dataset, "dataset")
        raise DatasetError(
            f"The dataset cannot be sent to the workers: {part} cannot be pickled ({error}). "
            'Pass multiprocessing_context="fork", or create that object on first use.'
        ) from error


def load_job(pickled_job: PickledJob) -> Job:
    """Unpickle a job, apply its settings, and return the job."""
    try:
        buffers = (frozen.attach(fd, length) for fd, length in pickled_job.fds.items())
        job, settings = pickle.loads(pickled_job.pickled, buffers=buffers)
        for apply in settings:
            apply()
    except Exception:
        raise DatasetError(
            "The dataset could not be unpickled in the workers. Pass "
            f'multiprocessing_context="fork", or fix this error:\n{traceback.format_exc()}'
        ) from None
    return job  # type: ignore[no-any-return]


def _unpicklable_part(value: Any, name: str, depth: int = 4) -> str:
    """Return the name of the innermost attribute or list item that cannot be pickled."""
    import cloudpickle

    parts = {f"{name}.{key}": part for key, part in getattr(value, "__dict__", {}).items()}
    if isinstance(value, list | tuple):
        parts = {f"{name}[{number}]": part for number, part in enumerate(value[:100])}
    for part_name, part in parts.items() if depth else ():
        try:
            cloudpickle.dumps(part)
        except Exception:
            return _unpicklable_part(part, part_name, depth - 1)
    return name
