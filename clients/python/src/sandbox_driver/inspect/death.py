"""Finding out whether a failure inside a sandbox was the sandbox's own end, and why it ended."""

from __future__ import annotations

from contextlib import suppress

from inspect_ai.util import SandboxUnavailableError

from .._async.sandbox import AsyncSandbox
from ..errors import ConflictError, NotFoundError, SandboxError
from ..models import Exit, Status

_SETTLING_SECONDS = 10


class SandboxDiedError(SandboxUnavailableError):
    """The sandbox has ended, or been deleted. The message says why."""

    def __init__(self, message: str, exit: Exit | None = None) -> None:
        super().__init__(message)
        self.exit = exit
        """How it ended, unless it was deleted."""


def end_of(status: Status, container: str) -> Exit | None:
    """The end of the run, or else of this container in it."""
    ends = (each.exit for each in status.containers if each.name == container)
    return status.exit or next(ends, None)


def explain(name: str, end: Exit) -> str:
    """An exit in one line."""
    facts = {
        "cause": end.cause,
        "operation": end.operation,
        "reason": end.reason,
        "code": end.code,
        "signal": end.signal,
        "container": end.container,
    }
    told = ", ".join(f"{key} {value}" for key, value in facts.items() if value is not None)
    return f"the sandbox {name} has died: {told}" + "".join(f"; {e.fact}" for e in end.evidence)


async def find_death(box: AsyncSandbox, container: str) -> SandboxDiedError | None:
    """The container's death, if it has died or is dying. `None` also if nobody can say."""
    # A container's other processes die before its first one does, so just after a command was
    # killed the status may still say `running`. Only a container that lives can answer a call.
    with suppress(SandboxError):
        await box.stat("/", container=container)
        return None
    try:
        status = await box.status()
        if status.phase in ("paused", "unknown"):
            return None

        def ended(now: Status) -> Exit | None:
            return now.last_exit if now.run > status.run else end_of(now, container)

        end = ended(status) or await box.wait_for(ended, _SETTLING_SECONDS)
    except (NotFoundError, ConflictError):
        return SandboxDiedError(f"the sandbox {box.name} has been deleted")
    except SandboxError:
        return None
    return SandboxDiedError(explain(box.name, end), end)
