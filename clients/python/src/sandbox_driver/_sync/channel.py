"""A session for threads: the async one, on an event loop in a thread of its own.

A session must be read while it is written, which two threads cannot safely do on one TLS socket.
"""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Generator, Mapping
from concurrent.futures import CancelledError
from contextlib import contextmanager
from typing import Any, TypeVar

from anyio.from_thread import BlockingPortal, start_blocking_portal

from .._async import channel
from .._endpoint import Endpoint
from ..errors import InvalidInputError
from ..models import ExecResult
from ..output import Output

T = TypeVar("T")


@contextmanager
def open_channel(
    endpoint: Endpoint,
    path: str,
    query: Mapping[str, Any],
    request: dict[str, Any] | None = None,
    *,
    needs_whole_input: bool = False,
) -> Generator[Channel]:
    """Opens a session, and waits until it has started. `request` is its first message."""
    with start_blocking_portal() as portal:
        opening = channel.open_channel(
            endpoint, path, query, request, needs_whole_input=needs_whole_input
        )
        opened = portal.wrap_async_context_manager(opening)
        inner = opened.__enter__()
        try:
            yield Channel(inner, portal)
        except BaseException:
            # The caller's exception stays here: a `KeyboardInterrupt` would stop the event loop.
            opened.__exit__(Exception, Exception("the block has failed"), None)
            raise
        opened.__exit__(None, None, None)


class Channel:
    """An open session. Any number of threads may use it at once."""

    def __init__(self, inner: channel.AsyncChannel, portal: BlockingPortal) -> None:
        self._inner = inner
        self._portal = portal
        self.command = inner.command

    def _call(self, method: Callable[[], Awaitable[T]]) -> T:
        try:
            return self._portal.call(method)
        except (RuntimeError, CancelledError) as error:
            raise InvalidInputError("the session is closed") from error

    def write(self, data: bytes, end: bool, wait: bool) -> bool:
        return self._call(lambda: self._inner.write(data, end, wait))

    def read(self) -> Output | None:
        return self._call(self._inner.read)

    def read_command(self) -> Output | None:
        return self._call(self._inner.read_command)

    def result(self) -> ExecResult:
        return self._call(self._inner.result)

    def request(self, message: dict[str, Any]) -> None:
        self._call(lambda: self._inner.request(message))
