"""A session on its WebSocket. Two tasks move the bytes, so that no call can block another."""

from __future__ import annotations

import base64
import os
from collections.abc import AsyncGenerator, Callable, Mapping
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

_CLOSING_SECONDS = 2


@asynccontextmanager
async def open_channel(
    endpoint: Endpoint, path: str, query: Mapping[str, Any], request: dict[str, Any] | None = None
) -> AsyncGenerator[AsyncChannel]:
    """Opens a session, and waits until it has started. `request` is its first message."""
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
            tasks.start_soon(channel.receive_all)
            tasks.start_soon(channel.send_all)
            try:
                await channel.until(lambda: session.started)
                yield channel
            except anyio.get_cancelled_exc_class():
                raise
            except BaseException as error:
                # Raised in here, it would reach the caller inside an exception group.
                failure = error
            else:
                await channel.close_gently()
            finally:
                channel.fail(InvalidInputError("the session is closed"))
                tasks.cancel_scope.cancel()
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

    async def close_gently(self) -> None:
        """Waits for the server to close too: a reset could lose input that is on its way."""
        self._session.close()
        self._notify()
        with anyio.move_on_after(_CLOSING_SECONDS):
            while not self._session.failure:
                await self._changed.wait()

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
