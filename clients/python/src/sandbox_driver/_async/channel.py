"""A session on its WebSocket. Two tasks move the bytes, so that no call can block another."""

from __future__ import annotations

import base64
import logging
import os
from collections.abc import AsyncGenerator, Awaitable, Callable, Mapping
from contextlib import aclosing, asynccontextmanager
from typing import Any

import anyio
import httpcore

from .. import _wire
from .._decode import MALFORMED
from .._endpoint import Endpoint
from .._session import WINDOW, Session
from ..errors import InvalidInputError, SandboxError, TimedOutError, UnreachableError
from ..models import DetachedCommand, ExecResult
from ..output import Output
from .http import AsyncHttp
from .primitives import uninterrupted

_log = logging.getLogger("sandbox_driver")

_CLOSING_SECONDS = 2


@asynccontextmanager
async def open_channel(
    endpoint: Endpoint,
    path: str,
    query: Mapping[str, Any],
    request: dict[str, Any] | None = None,
    *,
    needs_whole_input: bool = False,
) -> AsyncGenerator[AsyncChannel]:
    """Opens a session, and waits until it has started. `request` is its first message.

    The server ends the input when a session closes. With `needs_whole_input`, a command that
    would take a part for the whole is killed before that.
    """
    session = Session()
    if request is not None:
        session.send(request)
    headers = {
        "connection": "Upgrade",
        "upgrade": "websocket",
        "sec-websocket-version": "13",
        "sec-websocket-key": base64.b64encode(os.urandom(16)).decode(),
    }
    failure = None
    async with (
        aclosing(AsyncHttp(endpoint)) as http,
        http.open("GET", path, {**query, "window": WINDOW}, headers=headers) as reply,
    ):
        if reply.status_code != 101:
            raise _wire.foreign(endpoint.url, f"the status {reply.status_code}", False)
        channel = AsyncChannel(session, reply.extensions["network_stream"], endpoint.url)
        async with anyio.create_task_group() as tasks:
            # Shielded, since a kill must get through after the caller's scope is cancelled.
            receiving, sending = anyio.CancelScope(shield=True), anyio.CancelScope(shield=True)
            tasks.start_soon(channel.pump, channel.receive_all, receiving)
            tasks.start_soon(channel.pump, channel.send_all, sending)
            try:
                try:
                    await channel.until(lambda: session.started)
                    yield channel
                finally:
                    if needs_whole_input and session.awaits_input and not session.failure:
                        await uninterrupted(channel.kill_quietly)
                await channel.close_gently()
            except anyio.get_cancelled_exc_class():
                raise
            except BaseException as error:
                # Raised in here, it would reach the caller inside an exception group.
                failure = error
                if isinstance(error, Exception):
                    await channel.close_briefly()
            finally:
                channel.fail(InvalidInputError("the session is closed"))
                receiving.cancel()
                sending.cancel()
    if failure is not None:
        raise failure


class AsyncChannel:
    """An open session. Any number of tasks may use it at once."""

    def __init__(self, session: Session, stream: httpcore.AsyncNetworkStream, url: str) -> None:
        self._session = session
        self._stream = stream
        self._url = url
        self._changed = anyio.Event()
        self._sending = False

    @property
    def command(self) -> DetachedCommand | None:
        return self._session.command

    def _notify(self) -> None:
        self._changed.set()
        self._changed = anyio.Event()

    def fail(self, error: SandboxError) -> None:
        """Ends every wait that has not got what it waits for."""
        self._session.failure = self._session.failure or error
        self._notify()

    async def until(self, is_done: Callable[[], object]) -> None:
        """Lets the sender see what is queued, and waits."""
        self._notify()
        while not is_done():
            if self._session.failure:
                raise self._session.failure
            await self._changed.wait()

    async def pump(self, work: Callable[[], Awaitable[None]], scope: anyio.CancelScope) -> None:
        """Runs `receive_all` or `send_all` until `scope` is cancelled."""
        with scope:
            try:
                await work()
            except anyio.get_cancelled_exc_class():
                # An event loop that shuts down cancels every task, and no wait may outlast this.
                self.fail(InvalidInputError("the session is closed"))
                raise

    async def receive_all(self) -> None:
        try:
            while data := await self._stream.read(256 << 10, _wire.SILENCE):
                if not self._session.receive(data):
                    break
                self._notify()
            message = f"the server at {self._url} has ended the session"
            self.fail(UnreachableError(message, outcome_unknown=True))
        except _wire.NETWORK_ERRORS as error:
            self.fail(_wire.lost(self._url, error, True))
        except MALFORMED as error:
            self.fail(_wire.foreign(self._url, f"a malformed message ({error})", True))

    async def send_all(self) -> None:
        try:
            while not self._session.failure:
                if data := self._session.outgoing():
                    self._sending = True
                    await self._stream.write(data)
                    self._sending = False
                    self._notify()
                else:
                    await self._changed.wait()
        except httpcore.WriteError:
            # The server has hung up. What it said before is still to be read, and tells why.
            pass
        except _wire.NETWORK_ERRORS as error:
            self.fail(_wire.lost(self._url, error, True))

    async def kill_quietly(self) -> None:
        """Kills the command while an exception is on its way, which a failure must not hide."""
        try:
            await self.request({"type": "kill"})
        except SandboxError as error:
            if self._session.started:
                _log.warning("a command may run on with only part of its input: %s", error)

    async def close_gently(self) -> None:
        """Waits for the server to close too: a reset could lose input that is on its way."""
        session = self._session
        session.close()
        await self.until(lambda: session.failure or not session.has_input_on_its_way)
        if session.has_input_on_its_way and not session.is_closed:
            message = f"the last input may be lost: {session.failure}"
            raise UnreachableError(message, outcome_unknown=True)
        await self._linger()

    async def close_briefly(self) -> None:
        """Like `close_gently`, but it neither holds up nor hides an exception."""
        self._session.close()
        await self._linger()

    async def _linger(self) -> None:
        with anyio.move_on_after(_CLOSING_SECONDS):
            await self.until(lambda: self._session.failure)

    async def write(self, data: bytes, end: bool, wait: bool) -> bool:
        """Queues input and perhaps its end. Says whether anything still reads it."""
        session = self._session
        if data and session.input_ended:
            raise InvalidInputError("the input has been ended")
        session.write(data)
        if end:
            session.end_input()
        await self.until(
            lambda: (
                not wait or session.input_closed or not (session.has_unsent_input or self._sending)
            )
        )
        return not session.input_closed

    async def read(self) -> Output | None:
        """The next piece of output, or `None` at its end."""
        session = self._session
        await self.until(lambda: session.has_output or session.output_ended)
        if session.has_output:
            piece = session.take_output()
            self._notify()
            return piece
        if session.output_error:
            raise session.output_error
        return None

    async def read_command(self) -> Output | None:
        """Like `read`, but a command's own timeout is its result, and no error of its output."""
        try:
            return await self.read()
        except TimedOutError:
            if (await self.result()).timed_out:
                return None
            raise

    async def result(self) -> ExecResult:
        """How the command has ended."""
        session = self._session
        await self.until(lambda: session.result or session.result_error)
        if session.result_error:
            raise session.result_error
        assert session.result
        return session.result

    async def request(self, message: dict[str, Any]) -> None:
        """Sends a message, and waits for its reply."""
        session = self._session
        number = session.request(message)
        await self.until(lambda: number in session.replies)
        if error := session.replies.pop(number):
            raise error
