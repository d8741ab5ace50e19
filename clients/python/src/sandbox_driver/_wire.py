"""Requests and replies as they travel, with no I/O."""

from __future__ import annotations

import io
import json
import math
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from datetime import timedelta
from typing import Any, TypeAlias
from urllib.parse import quote

import httpcore

from .errors import (
    InvalidInputError,
    PermissionDeniedError,
    SandboxError,
    UnreachableError,
    error_from_json,
)

Duration: TypeAlias = float | timedelta | str
"""Seconds, a `timedelta`, or text like `90s` or `1h30m`."""

BYTES = "application/octet-stream"
TAR = "application/x-tar"

SILENCE = 30.0
"""After this many seconds without a byte, an event stream or a session is dead."""

NETWORK_ERRORS = (
    httpcore.NetworkError,
    httpcore.TimeoutException,
    httpcore.RemoteProtocolError,
    httpcore.ProxyError,
)
_NEVER_SENT = (httpcore.ConnectError, httpcore.ConnectTimeout, httpcore.ProxyError)


def span(time: Duration | None) -> str | None:
    """A duration as the server reads it."""
    if time is None or isinstance(time, str):
        return time
    seconds = time.total_seconds() if isinstance(time, timedelta) else time
    if not 0 <= seconds < math.inf:
        raise InvalidInputError(f"{seconds} is not a number of seconds to wait")
    return f"{math.ceil(round(seconds * 1000, 6))}ms"


def segment(what: str, name: str) -> str:
    """A name as one segment of a path.

    Encoding does not protect dots and slashes, since a proxy may decode and then resolve them.
    """
    if name in ("", ".", "..") or "/" in name or "\\" in name:
        raise InvalidInputError(f"{name[:200]!r} is not a valid {what}")
    return quote(utf8(name), safe="")


def utf8(data: str | bytes) -> bytes:
    """Text as bytes. An error does not quote it."""
    try:
        return data.encode() if isinstance(data, str) else data
    except UnicodeEncodeError:
        raise InvalidInputError("some text has a lone surrogate, which UTF-8 cannot hold") from None


def words(command: Iterable[str]) -> list[str]:
    """A command as a list. One string would be taken for a list of letters."""
    if isinstance(command, str | bytes):
        raise InvalidInputError('a command is a list of words: for a shell, use ["sh", "-c", line]')
    return list(command)


def check_archive(archive: object) -> None:
    """Refuses what would be sent as text."""
    if isinstance(archive, str | os.PathLike | io.TextIOBase):
        raise InvalidInputError('give the archive as bytes, or as a file that is opened with "rb"')


def given(options: Mapping[str, Any]) -> dict[str, Any]:
    """The options that are set, so that an earlier server meets none that it would refuse."""
    return {
        key: value for key, value in options.items() if value is not None and value is not False
    }


def target(path: str, query: Mapping[str, Any] | None) -> str:
    """A path with its query."""
    pairs = [
        f"{key}={quote(utf8('true' if value is True else str(value)), safe='')}"
        for key, value in given(query or {}).items()
    ]
    return f"{path}?{'&'.join(pairs)}" if pairs else path


def _plain(value: object) -> object:
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, Mapping):
        return dict(value)
    raise TypeError(f"a value of the type {type(value).__name__} has no JSON form")


_ENCODER = json.JSONEncoder(
    ensure_ascii=False, allow_nan=False, separators=(",", ":"), default=_plain
)


def dump(body: object) -> bytes:
    """A request's JSON."""
    try:
        return utf8(_ENCODER.encode(body))
    except (TypeError, ValueError) as error:
        raise InvalidInputError(f"cannot send the request: {error}") from None


def refusal(url: str, status: int, body: bytes, changes: bool) -> SandboxError:
    """The error of a reply that is no success. Only the server's own body tells of a sandbox."""
    with suppress(ValueError, TypeError, KeyError):
        return error_from_json(json.loads(body)["error"])
    if status in (401, 403):
        return PermissionDeniedError(f"{url} refuses the call, with the status {status}")
    return foreign(url, f"the status {status}", changes)


def foreign(url: str, what: str, changes: bool) -> UnreachableError:
    """The error of a reply that cannot be the server's, such as a proxy's."""
    message = f"the reply from {url} is not a sandbox server's: it has {what}"
    return UnreachableError(message, outcome_unknown=changes)


def lost(url: str, cause: Exception, changes: bool) -> UnreachableError:
    """The error of a connection that failed."""
    silent = isinstance(cause, httpcore.TimeoutException)
    why = "it is silent" if silent else str(cause) or "the connection broke"
    if isinstance(cause, _NEVER_SENT):
        if any(isinstance(inner, FileNotFoundError) for inner in cause.args):
            why = "the socket does not exist. `sandboxctl serve` starts a server"
        return UnreachableError(f"cannot reach the server at {url}: {why}")
    return UnreachableError(f"lost the server at {url}: {why}", outcome_unknown=changes)


def was_sent(error: SandboxError) -> bool:
    """Whether a failed call got as far as a connection."""
    return not isinstance(error.__cause__, _NEVER_SENT)


class EventParser:
    """Splits server-sent events. Only CR and LF end a line: U+2028 may stand in JSON as it is."""

    def __init__(self) -> None:
        self._line = bytearray()
        self._data: list[bytes] = []

    def feed(self, chunk: bytes) -> Iterator[dict[str, Any]]:
        """The events that this chunk completes. Raises `ValueError` at one that is no object."""
        *ended, rest = chunk.split(b"\n")
        for end in ended:
            line = bytes(self._line + end).removesuffix(b"\r")
            self._line.clear()
            if line.startswith(b"data:"):
                self._data.append(line[5:])
            elif not line and self._data:
                event = json.loads(b"\n".join(self._data))
                self._data.clear()
                if not isinstance(event, dict):
                    raise ValueError("an event is not an object")
                yield event
        self._line += rest
