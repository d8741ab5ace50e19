"""A command that runs, and a connection to a port."""

from __future__ import annotations

from collections.abc import AsyncIterator

from .._wire import utf8
from ..errors import InvalidInputError
from ..models import DetachedCommand, ExecResult
from ..output import MAX_OUTPUT, ExecOutput, Output
from .channel import AsyncChannel


class AsyncProcess:
    """A command that runs. Iterate over it for its output.

    About 1 MiB is buffered each way, so a command whose output nobody reads is blocked. `kill`,
    `signal` and `resize` never wait behind either.
    """

    def __init__(self, channel: AsyncChannel, has_input: bool) -> None:
        self._channel = channel
        self._has_input = has_input

    @property
    def command(self) -> DetachedCommand | None:
        """The detached command, as it was when `attach` found it."""
        return self._channel.command

    async def write(self, data: bytes | str) -> bool:
        """Sends input, as fast as it is read. False means that nothing reads it any more."""
        return await self._channel.write(self._input(data), end=False, wait=True)

    async def end_input(self) -> None:
        """Ends the input."""
        await self._channel.write(b"", end=True, wait=True)

    async def read(self) -> Output | None:
        """The next piece of output, or `None` at its end."""
        return await self._channel.read_command()

    async def __aiter__(self) -> AsyncIterator[Output]:
        while piece := await self.read():
            yield piece

    async def wait(self) -> ExecResult:
        """Waits for its end. A timeout is a result, and no error."""
        return await self._channel.result()

    async def communicate(
        self, input: bytes | str = b"", *, max_output: int = MAX_OUTPUT
    ) -> ExecOutput:
        """Sends the input and ends it, keeps the start of each stream, and waits for the end."""
        if max_output < 0:
            raise InvalidInputError("max_output is below 0")
        if input or self._has_input:
            await self._channel.write(self._input(input), end=True, wait=False)
        stdout, stderr, truncated = bytearray(), bytearray(), False
        while piece := await self.read():
            kept = stderr if piece.stream == "stderr" else stdout
            room = max_output - len(kept)
            truncated |= len(piece.data) > room
            kept += piece.data[:room]
        end = await self.wait()
        return ExecOutput(
            end.code, end.signal, end.timed_out, truncated, bytes(stdout), bytes(stderr)
        )

    async def resize(self, columns: int, rows: int) -> None:
        """Changes the size of its terminal."""
        if not (0 <= columns < 65536 and 0 <= rows < 65536):
            raise InvalidInputError(f"a terminal cannot have {columns} columns and {rows} rows")
        await self._channel.request({"type": "resize", "columns": columns, "rows": rows})

    async def signal(self, signal: int | str) -> None:
        """Signals its process group. Give a name like `TERM`, or Linux's number."""
        await self._channel.request({"type": "signal", "signal": signal})

    async def kill(self) -> None:
        """Kills it and its children. Succeeds if it has ended."""
        await self._channel.request({"type": "kill"})

    def _input(self, data: bytes | str) -> bytes:
        if not self._has_input:
            raise InvalidInputError("the command has no input: spawn it with stdin=True")
        return bytes(utf8(data))


class AsyncConnection:
    """A byte stream to a port inside a sandbox. Each direction ends apart from the other."""

    def __init__(self, channel: AsyncChannel) -> None:
        self._channel = channel

    async def write(self, data: bytes) -> bool:
        """Sends bytes, as fast as they are read. False means that nothing reads them any more."""
        return await self._channel.write(bytes(data), end=False, wait=True)

    async def end_input(self) -> None:
        """Ends this side's direction."""
        await self._channel.write(b"", end=True, wait=True)

    async def read(self) -> bytes:
        """The next bytes, or none at the end."""
        piece = await self._channel.read()
        return piece.data if piece else b""

    async def __aiter__(self) -> AsyncIterator[bytes]:
        while data := await self.read():
            yield data
