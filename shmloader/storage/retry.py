"""Retries a request that failed for a reason that may be temporary."""

from __future__ import annotations

import asyncio
import random
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

from ..errors import ShmLoaderError

Result = TypeVar("Result")

TRIES = 8
FIRST_PAUSE = 0.1  # seconds; it doubles after each try
FIRST_TIMEOUT = 15.0  # seconds; it doubles after each timeout, so that a slow link can succeed
_LONGEST_PAUSE, _LONGEST_TIMEOUT = 30.0, 240.0

_PERMANENT = (
    FileNotFoundError,
    PermissionError,
    IsADirectoryError,
    NotADirectoryError,
    ImportError,
    TypeError,
    ValueError,
    ShmLoaderError,
)
_PERMANENT_NAMES = ("CredentialsError", "ValidationError", "ProfileNotFound", "TooManyRedirects")
_jitter = random.SystemRandom()  # using the global generator would change the augmentation


async def with_retries(request: Callable[[], Awaitable[Result]]) -> Result:
    """Await `request()` up to TRIES times, with growing pauses. A permanent error ends it."""
    timeout = FIRST_TIMEOUT
    for attempt in range(1, TRIES + 1):
        try:
            return await asyncio.wait_for(request(), timeout)
        except Exception as error:
            if not _is_transient(error):
                raise
            last = error
        if isinstance(last, asyncio.TimeoutError):
            timeout = min(2 * timeout, _LONGEST_TIMEOUT)
        if attempt < TRIES:
            pause = FIRST_PAUSE * 2**attempt * _jitter.uniform(0.25, 0.75)
            await asyncio.sleep(min(max(pause, _retry_after(last)), _LONGEST_PAUSE))
    raise ConnectionError(f"{TRIES} tries failed; the last with {type(last).__name__} {last}")


def status_of(error: BaseException) -> int | None:
    """Return the HTTP status of an error from aiohttp or s3fs, or None."""
    reply: Any = getattr(error.__cause__, "response", None)
    if isinstance(reply, dict):
        return reply.get("ResponseMetadata", {}).get("HTTPStatusCode")  # type: ignore[no-any-return]
    return getattr(error, "status", None)


def _is_transient(error: Exception) -> bool:
    """Return whether another try might succeed."""
    if (status := status_of(error)) and not isinstance(error, TimeoutError):
        return status in (408, 429) or status >= 500
    return not isinstance(error, _PERMANENT) and not type(error).__name__.endswith(_PERMANENT_NAMES)


def _retry_after(error: Exception) -> int:
    """Return the seconds in the server's Retry-After header, or 0."""
    seconds = (getattr(error, "headers", None) or {}).get("Retry-After", "")
    return int(seconds) if seconds.isdecimal() else 0
