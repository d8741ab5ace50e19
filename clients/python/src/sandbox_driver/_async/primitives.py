"""What the async client does otherwise than the sync one."""

from __future__ import annotations

import asyncio
import functools
from collections.abc import AsyncIterable, AsyncIterator, Callable, Coroutine, Generator, Iterable
from contextlib import AbstractAsyncContextManager
from types import TracebackType
from typing import IO, Any, Generic, ParamSpec, TypeAlias, TypeVar

import anyio
import anyio.lowlevel
import anyio.to_thread
import httpcore

P = ParamSpec("P")
T = TypeVar("T")
C = TypeVar("C", bound=AbstractAsyncContextManager[Any])

Source: TypeAlias = bytes | IO[bytes] | Iterable[bytes] | AsyncIterable[bytes]
"""An archive to send."""


def network() -> httpcore.AsyncNetworkBackend:
    """What makes connections, under asyncio or Trio."""
    backend: Any = httpcore.AnyIOBackend()
    assert isinstance(backend, httpcore.AsyncNetworkBackend)
    return backend


async def sleep(seconds: float) -> None:
    await anyio.sleep(seconds)


async def blocking(work: Callable[[], T]) -> T:
    """Does what may wait for a disk."""
    return await anyio.to_thread.run_sync(work)


async def chunks(source: Source) -> AsyncIterator[bytes]:
    """A body in pieces."""
    if isinstance(source, bytes | bytearray | memoryview):
        yield bytes(source)
    elif isinstance(source, AsyncIterable):
        async for chunk in source:
            yield chunk
    elif hasattr(source, "read"):
        while chunk := await anyio.to_thread.run_sync(source.read, 1 << 20):
            yield chunk
    else:
        for chunk in source:
            yield chunk


async def uninterrupted(work: Callable[[], Coroutine[Any, Any, T]]) -> T:
    """Does the work to its end. A cancellation takes effect after that."""
    with anyio.CancelScope(shield=True):
        try:
            asyncio.get_running_loop()
        except RuntimeError:
            return await work()
        # AnyIO's shield does not hold against `Task.cancel`, so the work gets a task of its own.
        task, cancelled = asyncio.ensure_future(work()), None
        while not task.done():
            try:
                await asyncio.wait([task])
            except asyncio.CancelledError as error:
                cancelled = error
        if cancelled is not None:
            raise cancelled from (None if task.cancelled() else task.exception())
    return task.result()


async def undone_if_interrupted(
    make: Callable[[], Coroutine[Any, Any, T]], undo: Callable[[T], Coroutine[Any, Any, None]]
) -> T:
    """Makes something that the caller gets, or that is undone.

    The server finishes a call whose caller has gone, so only its reply tells what to undo.
    """
    made: list[T] = []

    async def keep() -> None:
        made.append(await make())

    await anyio.lowlevel.checkpoint_if_cancelled()
    try:
        await uninterrupted(keep)
        await anyio.lowlevel.checkpoint_if_cancelled()
    except BaseException:
        if made:
            await uninterrupted(lambda: undo(made[0]))
        raise
    return made[0]


class Enterable(Coroutine[Any, Any, C], Generic[C]):
    """A call whose result can be awaited, or entered at once with `async with`."""

    def __init__(self, call: Coroutine[Any, Any, C]) -> None:
        self._call = call

    def __await__(self) -> Generator[Any, None, C]:
        return self._call.__await__()

    def send(self, value: Any) -> Any:
        return self._call.send(value)

    def throw(self, *error: Any) -> Any:
        return self._call.throw(*error)

    def close(self) -> None:
        self._call.close()

    async def __aenter__(self) -> C:
        self._entered = await self._call
        await self._entered.__aenter__()
        return self._entered

    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        await self._entered.__aexit__(kind, error, traceback)


def enterable(method: Callable[P, Coroutine[Any, Any, C]]) -> Callable[P, Enterable[C]]:
    """Lets `async with method()` stand for `async with await method()`."""

    @functools.wraps(method)
    def call(*args: P.args, **kwargs: P.kwargs) -> Enterable[C]:
        return Enterable(method(*args, **kwargs))

    return call
