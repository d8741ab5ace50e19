"""A session's windows, against the server's end of a WebSocket in memory."""

from __future__ import annotations

import json
from typing import Any

import pytest
from wsproto import ConnectionType
from wsproto.connection import Connection
from wsproto.events import BytesMessage, Event, Ping, Pong, TextMessage

from sandbox_driver._session import WINDOW, Session


class Peer:
    def __init__(self) -> None:
        self.session = Session()
        self.socket = Connection(ConnectionType.SERVER)

    def send(self, message: bytes | dict[str, Any] | Event) -> None:
        if isinstance(message, bytes):
            message = BytesMessage(message)
        elif isinstance(message, dict):
            message = TextMessage(json.dumps(message))
        assert self.session.receive(self.socket.send(message))

    def received(self) -> list[Any]:
        """Each message's JSON, or its size, or the event itself."""
        while data := self.session.outgoing():
            self.socket.receive_data(data)
        return [self.plain(event) for event in self.socket.events()]

    @staticmethod
    def plain(event: Event) -> Any:
        if isinstance(event, TextMessage):
            return json.loads(event.data)
        return len(event.data) if isinstance(event, BytesMessage) else event


def test_input_stops_short_of_the_servers_limit_so_that_a_kill_is_read() -> None:
    peer = Peer()
    peer.session.write(bytes(1 << 20))
    peer.session.end_input()
    sent = sum(peer.received())
    assert 0 < sent < 1 << 20
    number = peer.session.request({"type": "kill"})
    assert peer.received() == [{"type": "kill", "id": number}]
    peer.send({"type": "ack", "bytes": sent})
    *rest, last = peer.received()
    assert (sent + sum(rest), last) == (1 << 20, {"type": "eof"})


def test_output_is_acknowledged_only_once_it_is_taken() -> None:
    peer = Peer()
    peer.send(b"\x02" + bytes(WINDOW // 2))
    assert peer.received() == []
    assert peer.session.take_output().stream == "stderr"
    assert peer.received() == [{"type": "ack", "bytes": WINDOW // 2}]


def test_pings_are_answered_and_what_is_unknown_takes_no_room() -> None:
    peer = Peer()
    peer.send(Ping(b"1"))
    peer.send({"type": "later", "error": 1})
    peer.send(b"\x09" + bytes(WINDOW // 2))
    assert peer.received() == [Pong(b"1"), {"type": "ack", "bytes": WINDOW // 2}]
    assert not peer.session.has_output


def test_a_server_that_ignores_the_window_cannot_fill_the_memory() -> None:
    peer = Peer()
    with pytest.raises(ValueError, match="window"):
        for _ in range(8):
            peer.send(b"\x01" + bytes(WINDOW // 2))
