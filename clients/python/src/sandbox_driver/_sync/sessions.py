# Generated from _async/sessions.py by tools/generate.py. Do not edit.
"""A command that runs, and a connection to a port."""

from __future__ import annotations

from collections.abc import Iterator

from .._wire import utf8
from ..errors import InvalidInputError
from ..models import DetachedCommand, ExecResult
from ..output import MAX_OUTPUT, ExecOutput, Output
from .channel import Channel


class Process:
    """A command that runs. Iterate over it for its output.

    About 1 MiB is buffered each way, so a command whose output nobody reads is blocked. `kill`,
    `signal` and `resize` never wait behind either.
    """

    def __init__(self, channel: Channel, has_input: bool) -> None:
        self._channel = channel
        self._has_input = has_input

    @property
    def command(self) -> DetachedCommand | None:
        """The detached command, as it was when `attach` found it."""
        return self._channel.command

    def write(self, data: bytes | str) -> bool:
        """Sends input, as fast as it is read. False means that nothing reads it any more."""
        return self._channel.write(self._input(data), end=False, wait=True)

    def end_input(self) -> None:
        """Ends the input."""
        self._channel.write(b"", end=True, wait=True)

    def read(self) -> Output | None:
        """The next piece of output, or `None` at its end."""
        return self._channel.read_command()

    def __iter__(self) -> Iterator[Output]:
        while piece := self.read():
            yield piece

    def wait(self) -> ExecResult:
        """Waits for its end. A timeout is a result, and no error."""
        return self._channel.result()

    def communicate(self, input: bytes | str = b"", *, max_output: int = MAX_OUTPUT) -> ExecOutput:
        """Sends the input and ends it, keeps the start of each stream, and waits for the end."""
        if max_output < 0:
            raise InvalidInputError("max_output is below 0")
        if input or self._has_input:
            self._channel.write(self._input(input), end=True, wait=False)
        stdout, stderr, truncated = bytearray(), bytearray(), False
        while piece := self.read():
            kept = stderr if piece.stream == "stderr" else stdout
            room = max_output - len(kept)
            truncated |= len(piece.data) > room
            kept += piece.data[:room]
        end = self.wait()
        return ExecOutput(
            end.code, end.signal, end.timed_out, truncated, bytes(stdout), bytes(stderr)
        )

    def resize(self, columns: int, rows: int) -> None:
        """Changes the size of its terminal."""
        if not (0 <= columns < 65536 and 0 <= rows < 65536):
            raise InvalidInputError(f"a terminal cannot have {columns} columns and {rows} rows")
        self._channel.request({"type": "resize", "columns": columns, "rows": rows})

    def signal(self, signal: int | str) -> None:
        """Signals its process group. Give a name like `TERM`, or Linux's number."""
        self._channel.request({"type": "signal", "signal": signal})

    def kill(self) -> None:
        """Kills it and its children. Succeeds if it has ended."""
        self._channel.request({"type": "kill"})

    def _input(self, data: bytes | str) -> bytes:
        if not self._has_input:
            raise InvalidInputError("the command has no input: spawn it with stdin=True")
        return bytes(utf8(data))


class Connection:
    """A byte stream to a port inside a sandbox. Each direction ends apart from the other."""

    def __init__(self, channel: Channel) -> None:
        self._channel = channel

    def write(self, data: bytes) -> bool:
        """Sends bytes, as fast as they are read. False means that nothing reads them any more."""
        return self._channel.write(bytes(data), end=False, wait=True)

    def end_input(self) -> None:
        """Ends this side's direction."""
        self._channel.write(b"", end=True, wait=True)

    def read(self) -> bytes:
        """The next bytes, or none at the end."""
        piece = self._channel.read()
        return piece.data if piece else b""

    def __iter__(self) -> Iterator[bytes]:
        while data := self.read():
            yield data
