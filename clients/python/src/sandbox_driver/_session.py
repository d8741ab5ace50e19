"""The state of one session, with no I/O: bytes go in, and bytes to send come out."""

from __future__ import annotations

import json
from collections import deque
from typing import Any

from wsproto import ConnectionType, events
from wsproto.connection import Connection, ConnectionState

from ._decode import optional
from ._wire import dump
from .errors import SandboxError, error_from_json
from .models import DetachedCommand, ExecResult
from .output import Output

WINDOW = 1 << 20
"""How much output may be on its way, or wait here to be read."""

_MESSAGE = 1 << 20
# The server stops reading at 1 MiB of input, and a `kill` would then wait behind that.
_INPUT_WINDOW = 768 << 10
_INPUT_PIECE = 128 << 10
_STREAMS = {1: "stdout", 2: "stderr"}


class Session:
    """Both directions of a session. Control messages overtake input that has not been sent."""

    def __init__(self) -> None:
        self.started = False
        self.command: DetachedCommand | None = None
        self.output_ended = False
        self.output_error: SandboxError | None = None
        self.result: ExecResult | None = None
        self.result_error: SandboxError | None = None
        self.input_closed = False
        self.replies: dict[int, SandboxError | None] = {}
        self.failure: SandboxError | None = None
        """Why nothing more will come."""
        self.is_closed = False
        """Whether the server has answered `close`, and so has read everything before that."""

        self._socket = Connection(ConnectionType.CLIENT)
        self._partial = bytearray()
        self._output: deque[Output] = deque()
        self._unread = 0
        self._to_acknowledge = 0
        self._input: deque[memoryview] = deque()
        self._input_ending = self._eof_sent = False
        self._unacknowledged = 0
        self._control: deque[events.Event] = deque()
        self._last_id = 0

    @property
    def has_output(self) -> bool:
        return bool(self._output)

    @property
    def input_ended(self) -> bool:
        return self._input_ending

    @property
    def has_unsent_input(self) -> bool:
        return bool(self._input) or self._input_ending != self._eof_sent

    @property
    def has_input_on_its_way(self) -> bool:
        """Whether the server has yet to acknowledge input that something may read."""
        return self._unacknowledged > 0 and self._takes_input

    @property
    def awaits_input(self) -> bool:
        """Whether the command would get less than its whole input if the session broke off now."""
        is_whole = self._input_ending and not self._input and not self._unacknowledged
        return not is_whole and self._takes_input

    @property
    def _takes_input(self) -> bool:
        return not self.input_closed and self.result is None

    def send(self, message: dict[str, Any]) -> None:
        """Queues a text message."""
        self._control.append(events.TextMessage(dump(message).decode()))

    def request(self, message: dict[str, Any]) -> int:
        """Queues a message that gets a reply, and gives its id."""
        self._last_id += 1
        self.send({**message, "id": self._last_id})
        return self._last_id

    def write(self, data: bytes) -> None:
        """Queues input."""
        if data and not self.input_closed:
            self._input.append(memoryview(data))

    def end_input(self) -> None:
        """Queues the end of the input."""
        self._input_ending = True

    def close(self) -> None:
        """Queues the end of the session."""
        self._control.append(events.CloseConnection(1000))

    def take_output(self) -> Output:
        """The next piece of output, for which the server gets room again."""
        piece = self._output.popleft()
        self._unread -= len(piece.data)
        self._to_acknowledge += len(piece.data)
        return piece

    def outgoing(self) -> bytes:
        """The next message to send, or nothing."""
        if self._socket.state is not ConnectionState.OPEN:
            return b""
        if self._to_acknowledge >= WINDOW // 4:
            self.send({"type": "ack", "bytes": self._to_acknowledge})
            self._to_acknowledge = 0
        if self._input_ending and not self._eof_sent and not self._input:
            self.send({"type": "eof"})
            self._eof_sent = True
        if self._control:
            return self._socket.send(self._control.popleft())
        room = min(_INPUT_PIECE, _INPUT_WINDOW - self._unacknowledged)
        if not self._input or room <= 0:
            return b""
        data = self._input.popleft()
        if len(data) > room:
            self._input.appendleft(data[room:])
        piece = bytes(data[:room])
        self._unacknowledged += len(piece)
        return self._socket.send(events.BytesMessage(piece))

    def receive(self, data: bytes) -> bool:
        """Takes bytes from the server, and says whether more may come.

        Raises one of `MALFORMED` for what is against the protocol.
        """
        self._socket.receive_data(data)
        for event in self._socket.events():
            if isinstance(event, events.CloseConnection):
                # A close that follows an error is the server's own, and answers nothing.
                self.is_closed = not self.failure and self._socket.state is ConnectionState.CLOSED
                return False
            if isinstance(event, events.Ping):
                self._control.append(event.response())
            elif isinstance(event, events.TextMessage | events.BytesMessage):
                self._receive_part(event)
        return self.failure is None

    def _receive_part(self, part: events.TextMessage | events.BytesMessage) -> None:
        self._partial += part.data.encode() if isinstance(part.data, str) else part.data
        if self._unread + len(self._partial) > WINDOW + 2 * _MESSAGE:
            raise ValueError("more than the window allows")
        if not part.message_finished:
            return
        whole, self._partial = bytes(self._partial), bytearray()
        if isinstance(part, events.TextMessage):
            self._receive_text(json.loads(whole))
        elif len(whole) > 1 and whole[0] in _STREAMS:
            self._output.append(Output(_STREAMS[whole[0]], whole[1:]))
            self._unread += len(whole) - 1
        elif whole:
            # A later server's stream takes up the window too.
            self._to_acknowledge += len(whole) - 1

    def _receive_text(self, message: Any) -> None:
        kind = message["type"]

        def error() -> SandboxError | None:
            return optional(error_from_json)(message.get("error"))

        if kind == "started":
            self.command = optional(DetachedCommand.from_json)(message.get("command"))
            self.started = True
        elif kind == "error":
            self.failure = self.failure or error_from_json(message["error"])
        elif kind == "eof":
            self.output_ended, self.output_error = True, error()
        elif kind == "exit" and message.get("result") is None:
            self.result_error = error_from_json(message["error"])
        elif kind == "exit":
            self.result = ExecResult.from_json(message["result"])
        elif kind == "input_closed":
            self.input_closed = True
            self._input.clear()
        elif kind == "ack":
            self._unacknowledged -= message["bytes"]
        elif kind == "reply":
            self.replies[message["id"]] = error()
