"""Retries a request that failed for a reason that may be temporary."""

from __future__ import annotations

import asyncio
import random
import time
from collections.abc import Awaitable, Callable
from email.utils import mktime_tz, parsedate_tz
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
    return _s3_reply(error).get("HTTPStatusCode") or getattr(error, "status", None)


def _s3_reply(error: BaseException) -> dict[str, Any]:
    """Return botocore's record of the reply that caused an error from s3fs, or an empty dict."""
    reply = getattr(error.__cause__, "response", None)
    return reply.get("ResponseMetadata", {}) if isinstance(reply, dict) else {}


def _is_transient(error: Exception) -> bool:
    """Return whether another try might succeed."""
    if (status := status_of(error)) and not isinstance(error, TimeoutError):
        return status in (408, 429) or status >= 500
    return not isinstance(error, _PERMANENT) and not type(error).__name__.endswith(_PERMANENT_NAMES)


def _retry_after(error: Exception) -> float:
    """Return the seconds that the server's Retry-After header asks for, or 0."""
    headers = _s3_reply(error).get("HTTPHeaders") or getattr(error, "headers", None) or {}
    if (value := headers.get("retry-after", "")).isdecimal():
        return float(value)
    # Count from the server's own time, because our clock may differ from it.
    now = _timestamp(headers.get("date", "")) or time.time()
    return (_timestamp(value) or now) - now


def _timestamp(date: str) -> float | None:
    """Return an HTTP date as seconds since 1970, or None if it is not a date."""
    try:
        parts = parsedate_tz(date)
        return mktime_tz(parts) if parts else None
    except (ValueError, OverflowError):
        return None
