"""What commands and containers write, and what a pull reports."""

from __future__ import annotations

import base64
from dataclasses import dataclass, field
from datetime import datetime
from functools import cached_property
from typing import Any

from ._decode import optional, read_time

MAX_OUTPUT = 16 << 20
"""How many bytes of each stream `exec` keeps, unless it is told otherwise."""


@dataclass(frozen=True)
class Output:
    """A piece of a command's output or of a log. It need not be a whole line."""

    stream: str
    """`stdout` or `stderr`."""
    data: bytes
    time: datetime | None = None
    """When it was written, in a log that was asked for `timestamps`."""

    @property
    def text(self) -> str:
        """The bytes as text, with U+FFFD for what is not UTF-8, like half a character."""
        return self.data.decode(errors="replace")

    @classmethod
    def from_json(cls, body: Any) -> Output:
        """Reads a log's `output` event."""
        time = optional(read_time)(body.get("time"))
        return cls(body["stream"], _exact(body["text"], body.get("base64")), time)


@dataclass(frozen=True)
class ExecOutput:
    """What a command wrote, and how it ended."""

    code: int | None
    """The exit code, which after a signal is 128 more than its number. `None` if it is unknown."""
    signal: int | None
    """The signal that ended it. It is never guessed from the code."""
    timed_out: bool
    """Whether it was killed for taking too long."""
    truncated: bool
    """Whether either stream went past the limit and was cut there."""
    stdout_bytes: bytes = field(repr=False)
    stderr_bytes: bytes = field(repr=False)

    @cached_property
    def stdout(self) -> str:
        """Standard output as text, with U+FFFD for what is not UTF-8."""
        return self.stdout_bytes.decode(errors="replace")

    @cached_property
    def stderr(self) -> str:
        """Standard error as text, with U+FFFD for what is not UTF-8."""
        return self.stderr_bytes.decode(errors="replace")

    @property
    def ok(self) -> bool:
        """Whether the command is known to have exited 0."""
        return self.code == 0

    @classmethod
    def from_json(cls, body: Any) -> ExecOutput:
        """Reads the reply to `exec`."""
        stdout = _exact(body["stdout"], body.get("stdout_base64"))
        stderr = _exact(body["stderr"], body.get("stderr_base64"))
        timed_out, truncated = bool(body.get("timed_out")), bool(body.get("truncated"))
        return cls(body.get("code"), body.get("signal"), timed_out, truncated, stdout, stderr)


@dataclass(frozen=True)
class PullProgress:
    """How far one layer of a pull has come, in bytes."""

    layer: str
    done: int
    total: int | None


def _exact(text: str, encoded: str | None) -> bytes:
    return bytes(text, "utf-8") if encoded is None else base64.b64decode(encoded)
