"""A limit on the waits of the current thread or task, which blocking reads cannot get otherwise."""

from __future__ import annotations

import math
import time
from collections.abc import Generator
from contextlib import contextmanager
from contextvars import ContextVar

_deadline: ContextVar[float] = ContextVar("sandbox_driver_deadline", default=math.inf)


@contextmanager
def until(deadline: float) -> Generator[None]:
    """Cuts each wait inside short at this time of `time.monotonic`."""
    token = _deadline.set(deadline)
    try:
        yield
    finally:
        _deadline.reset(token)


def clamp(seconds: float) -> float:
    """As much of a wait as the deadline leaves. Never 0, which makes a socket non-blocking."""
    return max(0.001, min(seconds, _deadline.get() - time.monotonic()))


def has_passed() -> bool:
    """Whether the deadline is over."""
    return time.monotonic() >= _deadline.get()
