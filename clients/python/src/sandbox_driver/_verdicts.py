"""What a status means to somebody who waits."""

from __future__ import annotations

import dataclasses
from datetime import datetime, timezone

from .errors import SandboxError, WrongPhaseError
from .models import Condition, Exit, LastKnown, Status

_POLICIES = ("never", "on-interruption", "on-failure", "always")
_INTERRUPTIONS = (
    "host_restart",
    "runtime_restart",
    "anchor_died",
    "monitor_died",
    "evicted",
    "node_lost",
)


def describe(status: Status) -> str:
    """The phase with its cause and conditions, to end a message with."""
    cause = f" ({status.exit.cause})" if status.exit else ""
    return status.phase + cause + "".join(f"; {each.message}" for each in status.conditions)


def if_ready(status: Status) -> Status | None:
    """The status if it is ready. Raises if it has ended and nothing is going to bring it back."""
    if status.ready:
        return status
    ended = status.phase in ("exited", "stopped", "gone")
    if ended and status.operation is None and not _will_restart(status):
        raise WrongPhaseError(f"{status.name} is {describe(status)}")
    return None


def _will_restart(status: Status) -> bool:
    mildest = _mildest_policy(status) if status.desired == "running" else None
    if mildest is None:
        return False
    # A later server's policy may well act.
    known = status.restart in _POLICIES
    return not known or _POLICIES.index(status.restart) >= _POLICIES.index(mildest)


def _mildest_policy(status: Status) -> str | None:
    """The first of the policies that would recover a sandbox which has ended."""
    if status.phase == "gone":
        return "always"
    if status.phase == "stopped":
        # It should be running and is not, so a start failed.
        return "on-interruption" if status.backoff else "on-failure"
    end = status.exit
    if end is None or end.cause == "requested":
        return None
    if end.cause in _INTERRUPTIONS:
        return "on-interruption"
    if end.cause == "external_request" or (end.cause, end.code) == ("exited", 0):
        return "always"
    return "on-failure"


class RunEnd:
    """Waits for the end of the first run that it sees, or of the next if that has not begun."""

    def __init__(self) -> None:
        self.run = 0

    def __call__(self, status: Status) -> Status | None:
        is_over = status.phase == "starting" and status.exit is not None
        self.run = self.run or max(status.run + is_over, 1)
        return status if status.run > self.run or self.among(status.exit) else None

    def among(self, *exits: Exit | None) -> Exit | None:
        """The end of that run, if it is one of these."""
        return next((end for end in exits if end and end.run == self.run), None)


def unknown(status: Status, error: SandboxError) -> Status:
    """What is left to say of a sandbox while its server cannot be asked."""
    last_known = status.last_known or LastKnown(phase=status.phase, at=datetime.now(timezone.utc))
    return dataclasses.replace(
        status,
        raw={},
        phase="unknown",
        ready=False,
        remedy="wait",
        last_known=last_known,
        conditions=[Condition(kind="runtime_unreachable", message=error.message)],
    )
