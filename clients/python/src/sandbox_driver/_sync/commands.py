# Generated from _async/commands.py by tools/generate.py. Do not edit.
"""Commands and connections inside a sandbox."""

from __future__ import annotations

import base64
from collections.abc import Generator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, TypedDict

from typing_extensions import Unpack

from .._decode import list_of
from .._wire import Duration, given, segment, span, utf8, words
from ..errors import InvalidInputError
from ..models import DetachedCommand
from ..output import MAX_OUTPUT, ExecOutput
from .channel import open_channel
from .handle import Handle
from .sessions import Connection, Process

# More input goes through a session, which has no limit and needs no copy in base64.
_INLINE_INPUT = 1 << 20


class CommandOptions(TypedDict, total=False):
    """How a command runs."""

    timeout: Duration | None
    """When it and its children are killed. The default is never."""
    env: Mapping[str, str] | None
    """Added to the container's environment."""
    workdir: str | None
    """An absolute path. The default is the container's."""
    user: str | None
    """`USER[:GROUP]`, by name or number. The default is the container's."""
    container: str | None
    """The default is the first workload."""
    tty: tuple[int, int] | None
    """Gives it a terminal of these columns and rows. Its two output streams are then one."""


class Commands(Handle):
    """The calls of a sandbox that run something in it."""

    def _request(self, command: Sequence[str], options: CommandOptions) -> dict[str, Any]:
        request = self._options(command=words(command), **options)
        request["timeout"] = span(options.get("timeout"))
        if (tty := options.get("tty")) is not None:
            if not isinstance(tty, tuple | list) or len(tty) != 2:
                raise InvalidInputError("give tty as (columns, rows)")
            request["tty"] = {"columns": tty[0], "rows": tty[1]}
        return given(request)

    def exec(
        self,
        command: Sequence[str],
        *,
        input: bytes | str | None = None,
        max_output: int = MAX_OUTPUT,
        **options: Unpack[CommandOptions],
    ) -> ExecOutput:
        """Runs a command, and keeps the first `max_output` bytes of each stream.

        A code other than 0 is a result, and so is a timeout. A command that cannot start raises
        `StartFailedError`. If the call is interrupted, the command runs on with all its input, or
        is killed if some of that has yet to reach the server.
        """
        data = b"" if input is None else utf8(input)
        if max_output < 0:
            raise InvalidInputError("max_output is below 0")
        request = self._request(command, options)
        if len(data) > _INLINE_INPUT or max_output != MAX_OUTPUT:
            path, stdin = f"{self._path}/spawn", bool(data)
            request |= given({"stdin": stdin})
            with open_channel(
                self._http.endpoint, path, {}, request, needs_whole_input=stdin
            ) as channel:
                return Process(channel, stdin).communicate(data, max_output=max_output)
        if data:
            request["input_base64"] = base64.b64encode(data).decode()
        path = f"{self._path}/exec"
        return self._http.call(ExecOutput.from_json, "POST", path, body=request)

    @contextmanager
    def spawn(
        self, command: Sequence[str], *, stdin: bool = False, **options: Unpack[CommandOptions]
    ) -> Generator[Process]:
        """Starts a command. Leaving the block ends its input, and does not end the command."""
        request = self._request(command, options) | given({"stdin": stdin})
        with open_channel(self._http.endpoint, f"{self._path}/spawn", {}, request) as channel:
            yield Process(channel, stdin)

    def spawn_detached(
        self, command: Sequence[str], **options: Unpack[CommandOptions]
    ) -> DetachedCommand:
        """Starts a command with no input, which any client can then find by its id."""
        request, path = self._request(command, options), f"{self._path}/commands"
        return self._http.call(DetachedCommand.from_json, "POST", path, body=request)

    def list_commands(self, *, container: str | None = None) -> list[DetachedCommand]:
        """A container's detached commands, oldest first."""
        query, path = self._options(container=container), f"{self._path}/commands"
        return self._http.call(list_of(DetachedCommand.from_json), "GET", path, query)

    @contextmanager
    def attach(self, id: str, *, container: str | None = None) -> Generator[Process]:
        """Finds a detached command. Each stream begins with the last 1 MiB that it wrote before."""
        path = f"{self._path}/commands/{segment('command id', id)}/attach"
        query = self._options(container=container)
        with open_channel(self._http.endpoint, path, query) as channel:
            yield Process(channel, False)

    def remove_command(self, id: str, *, container: str | None = None) -> None:
        """Kills a detached command with its children, and forgets it."""
        path = f"{self._path}/commands/{segment('command id', id)}"
        self._http.do("DELETE", path, self._options(container=container))

    @contextmanager
    def dial(self, port: int, *, container: str | None = None) -> Generator[Connection]:
        """Connects to a TCP port on the sandbox's loopback, whatever its network."""
        path = f"{self._path}/ports/{segment('port', str(port))}"
        query = self._options(container=container)
        with open_channel(self._http.endpoint, path, query) as channel:
            yield Connection(channel)
