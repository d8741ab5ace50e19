"""What becomes of a command's input when its session ends early."""

from __future__ import annotations

import asyncio
import json
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from typing import Any

import anyio
import anyio.to_thread
import pytest
from wsproto import ConnectionType, WSConnection
from wsproto.events import (
    AcceptConnection,
    BytesMessage,
    CloseConnection,
    Event,
    Ping,
    Pong,
    Request,
    TextMessage,
)

import sandbox_driver as sd
from sandbox_driver import AsyncClient, Client, Sandbox, Status
from sandbox_driver._async import channel
from support import status_json, unique

WEB = Status.from_json(status_json())


class Peer:
    """The server's end of a session."""

    def __init__(self, connection: socket.socket) -> None:
        self.connection = connection
        self.socket = WSConnection(ConnectionType.SERVER)
        self.events = self.read()

    def read(self) -> Iterator[Event]:
        while data := self.connection.recv(1 << 16):
            self.socket.receive_data(data)
            yield from self.socket.events()

    def expect(self, kind: type[Event]) -> Any:
        """The next event of this kind, or `None` if the client hangs up first."""
        return next((event for event in self.events if isinstance(event, kind)), None)

    def send(self, event: Event) -> None:
        self.connection.sendall(self.socket.send(event))

    def say(self, **message: object) -> None:
        self.send(TextMessage(json.dumps(message)))


@contextmanager
def session(script: Callable[[Peer], None]) -> Iterator[str]:
    """The URL of a server for one session, which runs `script` after the client's request."""

    def serve() -> None:
        with listener.accept()[0] as connection:
            peer = Peer(connection)
            peer.expect(Request)
            peer.send(AcceptConnection())
            peer.expect(TextMessage)
            script(peer)

    with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor() as threads:
        served = threads.submit(serve)
        yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        served.result()


class Stalled:
    """A command that says when it has had some input, and then reads no more."""

    def __init__(self, box: Sandbox) -> None:
        self.box, self.fifo = box, f"/tmp/{unique()}"
        assert box.exec(["mkfifo", self.fifo]).ok
        self.command = ["sh", "-c", f"read line; echo $$ >{self.fifo}; exec sleep 600"]

    def wait_for_input(self) -> None:
        self.pid = int(self.box.exec(["cat", self.fifo]).stdout)

    def wait_for_death(self) -> None:
        ran = self.box.exec(["sh", "-c", f"while kill -0 {self.pid}; do :; done"], timeout=20)
        assert not ran.timed_out, "the command runs on"


PROGRAM = """
import signal, sys
from sandbox_driver import Client

signal.signal(signal.SIGINT, signal.default_int_handler)
try:
    with Client() as client:
        client.get(sys.argv[1]).exec(sys.argv[2:], input=b"line\\n" * (4 << 20))
except KeyboardInterrupt:
    sys.exit(130)
"""


def test_ctrl_c_kills_a_command_that_lacks_some_of_its_input(box: Sandbox) -> None:
    stalled = Stalled(box)
    with subprocess.Popen([sys.executable, "-c", PROGRAM, box.name, *stalled.command]) as program:
        stalled.wait_for_input()
        program.send_signal(signal.SIGINT)
    assert program.returncode == 130
    stalled.wait_for_death()


@pytest.mark.anyio
@pytest.mark.parametrize("anyio_backend", ["asyncio", "trio"])
async def test_a_cancelled_scope_kills_a_command_that_lacks_some_of_its_input(box: Sandbox) -> None:
    stalled = Stalled(box)
    async with AsyncClient() as client, anyio.create_task_group() as tasks:
        own = await client.get(box.name)
        tasks.start_soon(lambda: own.exec(stalled.command, input=b"line\n" * (4 << 20)))
        await anyio.to_thread.run_sync(stalled.wait_for_input)
        tasks.cancel_scope.cancel()
    stalled.wait_for_death()


@pytest.mark.anyio
@pytest.mark.parametrize("stage", ["starting", "unacknowledged", "whole"])
async def test_a_cancelled_task_kills_its_command_unless_the_input_is_whole(stage: str) -> None:
    is_there, heard = threading.Event(), []

    def script(peer: Peer) -> None:
        if stage != "starting":
            peer.say(type="started")
            assert json.loads(peer.expect(TextMessage).data) == {"type": "eof"}
        if stage == "whole":
            peer.say(type="ack", bytes=5)
            # The answer shows that the client has read the acknowledgement.
            peer.send(Ping())
            peer.expect(Pong)
        is_there.set()
        if message := peer.expect(TextMessage):
            heard.append(json.loads(message.data)["type"])
            peer.say(type="reply", id=1)

    with session(script) as url:
        async with AsyncClient(url) as client:
            call = client.sandbox(WEB).exec(["cat"], input="hello", max_output=1)
            task = asyncio.create_task(call)
            await anyio.to_thread.run_sync(is_there.wait)
            task.cancel()
            with pytest.raises(asyncio.CancelledError):
                await task
    assert heard == ([] if stage == "whole" else ["kill"])


def write_and_leave(url: str) -> None:
    with Client(url) as client, client.sandbox(WEB).spawn(["cat"], stdin=True) as process:
        assert process.write("hello")


def write_and_leave_async(url: str) -> None:
    async def main() -> None:
        async with (
            AsyncClient(url) as client,
            client.sandbox(WEB).spawn(["cat"], stdin=True) as process,
        ):
            assert await process.write("hello")

    anyio.run(main)


@pytest.mark.parametrize("leave", [write_and_leave, write_and_leave_async])
@pytest.mark.parametrize("answer", ["close", "ack", "error", "hang-up"])
def test_leaving_a_session_waits_until_the_server_has_its_input(
    leave: Callable[[str], None], answer: str, monkeypatch: pytest.MonkeyPatch
) -> None:
    monkeypatch.setattr(channel, "_CLOSING_SECONDS", 0)

    def script(peer: Peer) -> None:
        peer.say(type="started")
        assert peer.expect(BytesMessage).data == b"hello"
        # wsproto sends no message after it has read a close, so these are made before.
        ack = peer.socket.send(TextMessage('{"type":"ack","bytes":5}'))
        error = {"type": "error", "error": {"kind": "unreachable", "message": "it shuts down"}}
        failing = peer.socket.send(TextMessage(json.dumps(error)))
        close = peer.socket.send(peer.expect(CloseConnection).response())
        answers = {"close": close, "ack": ack, "error": failing + close, "hang-up": b""}
        peer.connection.sendall(answers[answer])

    is_lost = answer in ("error", "hang-up")
    with (
        session(script) as url,
        pytest.raises(sd.UnreachableError) if is_lost else nullcontext() as raised,
    ):
        leave(url)
    assert raised is None or raised.value.outcome_unknown


def test_lost_input_does_not_hide_the_blocks_own_exception() -> None:
    def script(peer: Peer) -> None:
        peer.say(type="started")
        peer.expect(CloseConnection)

    with (
        session(script) as url,
        Client(url) as client,
        pytest.raises(ZeroDivisionError),
        client.sandbox(WEB).spawn(["cat"], stdin=True) as process,
    ):
        process.write("hello")
        raise ZeroDivisionError
