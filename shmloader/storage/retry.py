"""Tries a request again for as long as its failure may pass."""

from __future__ import annotations

import asyncio
import random
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

from ..errors import ShmLoaderError

Result = TypeVar("Result")

TRIES = 8
FIRST_PAUSE = 0.1  # seconds. It doubles with each try,
FIRST_TIMEOUT = 15.0  # and this with each timeout, so that a slow link gets there in the end
_LONGEST_PAUSE, _LONGEST_TIMEOUT = 30.0, 240.0

_FINAL = (
    FileNotFoundError,
    PermissionError,
    IsADirectoryError,
    NotADirectoryError,
    ImportError,
    TypeError,
    ValueError,
    ShmLoaderError,
)
_FINAL_NAMES = ("CredentialsError", "ValidationError", "ProfileNotFound", "TooManyRedirects")
_jitter = random.SystemRandom()  # the global generator belongs to the sample


async def persistently(request: Callable[[], Awaitable[Result]]) -> Result:
    timeout = FIRST_TIMEOUT
    for attempt in range(1, TRIES + 1):
        try:
            return await asyncio.wait_for(request(), timeout)
        except Exception as error:
            if not _may_pass(error):
                raise
            last = error
        if isinstance(last, asyncio.TimeoutError):
            timeout = min(2 * timeout, _LONGEST_TIMEOUT)
        if attempt < TRIES:
            pause = FIRST_PAUSE * 2**attempt * _jitter.uniform(0.25, 0.75)
            await asyncio.sleep(min(max(pause, _pause_asked_for(last)), _LONGEST_PAUSE))
    raise ConnectionError(f"{TRIES} tries failed; the last with {type(last).__name__} {last}")


def status_of(error: BaseException) -> int | None:
    """The HTTP status, where aiohttp keeps it or where s3fs does."""
    reply: Any = getattr(error.__cause__, "response", None)
    if isinstance(reply, dict):
        return reply.get("ResponseMetadata", {}).get("HTTPStatusCode")  # type: ignore[no-any-return]
    return getattr(error, "status", None)


def _may_pass(error: Exception) -> bool:
    if (status := status_of(error)) and not isinstance(error, TimeoutError):
        return status in (408, 429) or status >= 500
    return not isinstance(error, _FINAL) and not type(error).__name__.endswith(_FINAL_NAMES)


def _pause_asked_for(error: Exception) -> int:
    seconds = (getattr(error, "headers", None) or {}).get("Retry-After", "")
    return int(seconds) if seconds.isdecimal() else 0
