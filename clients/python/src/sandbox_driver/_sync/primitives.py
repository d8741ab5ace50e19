"""What the sync client does otherwise than the async one."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from typing import IO, TypeAlias, TypeVar

import httpcore

T = TypeVar("T")

Source: TypeAlias = bytes | IO[bytes] | Iterable[bytes]
"""An archive to send."""


def network() -> httpcore.NetworkBackend:
    """What makes connections."""
    return httpcore.SyncBackend()


def sleep(seconds: float) -> None:
    time.sleep(seconds)


def blocking(work: Callable[[], T]) -> T:
    """Does what may wait for a disk."""
    return work()


def chunks(source: Source) -> Iterator[bytes]:
    """A body in pieces."""
    if isinstance(source, bytes | bytearray | memoryview):
        yield bytes(source)
    elif hasattr(source, "read"):
        while chunk := source.read(1 << 20):
            yield chunk
    else:
        yield from source


def uninterrupted(work: Callable[[], T]) -> T:
    """Does the work. Nothing cancels a thread, and one more Ctrl-C is meant to end the wait."""
    return work()


def undone_if_interrupted(make: Callable[[], T], undo: Callable[[T], None]) -> T:
    """Makes something that the caller gets, or that is undone after Ctrl-C.

    The server finishes a call whose caller has gone, so only its reply tells what to undo. That is
    awaited in a thread, since signals interrupt only the main one.
    """
    if threading.current_thread() is not threading.main_thread():
        return make()
    made: Future[T] = Future()

    def work() -> None:
        if made.set_running_or_notify_cancel():
            try:
                made.set_result(make())
            except BaseException as error:
                made.set_exception(error)

    try:
        threading.Thread(target=work, name="sandbox-driver create", daemon=True).start()
        return made.result()
    except BaseException:
        if not made.cancel() and made.exception() is None:
            undo(made.result())
        raise
