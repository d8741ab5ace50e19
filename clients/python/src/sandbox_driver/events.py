"""What a watch yields, and how it catches up after a lost connection."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, TypeAlias

from ._decode import MALFORMED
from .errors import SandboxError, UnreachableError, error_from_json
from .models import Deleted, Status


@dataclass(frozen=True)
class Changed:
    """A sandbox's status, first or changed."""

    status: Status


@dataclass(frozen=True)
class Synced:
    """Every sandbox has been reported. After `Blind`, the watch has caught up."""


@dataclass(frozen=True)
class Unselected:
    """A sandbox's labels no longer match the selector. It still exists."""

    name: str
    id: str


@dataclass(frozen=True)
class Blind:
    """Changes go unseen from now until the next `Synced`. It comes again with each failure."""

    error: SandboxError


@dataclass(frozen=True)
class Unreadable:
    """A sandbox exists, but this client cannot decode its status. The watch goes on."""

    name: str | None
    """`None` if not even that can be read."""
    error: SandboxError


Event: TypeAlias = Changed | Synced | Deleted | Unselected | Unreadable | Blind


def event_from_json(body: dict[str, Any]) -> Event | None:
    """An event of `/v1/events`, or `None` for one from a later server."""
    match body.get("event"):
        case "status":
            return _status_event(body.get("status"))
        case "synced":
            return Synced()
        case "deleted":
            return Deleted.from_json(body)
        case "unselected":
            return Unselected(body["name"], body["id"])
        case "error":
            return Blind(error_from_json(body["error"]))
    return None


def _status_event(body: Any) -> Changed | Unreadable:
    try:
        return Changed(Status.from_json(body))
    except MALFORMED as error:
        # A new connection would give the same again, and never get as far as the others.
        name = body.get("name") if isinstance(body, dict) else None
        name = name if isinstance(name, str) else None
        message = f"cannot read the status of {name or 'a sandbox':.200}: {error!s:.200}"
        return Unreadable(name, UnreachableError(message))


@dataclass
class _Shown:
    id: str
    status: Status | None
    """`None` after an unreadable one, when any status is news."""

    def covers(self, status: Status) -> bool:
        """Whether a status adds nothing. An unreadable record is `unknown` at the same revision."""
        had = self.status
        return had is not None and (
            status.revision < had.revision
            or (status.revision, status.phase) == (had.revision, had.phase)
        )


class Reported:
    """What a watch has told its caller, so that a new connection adds only what has changed."""

    def __init__(self) -> None:
        self._known: dict[str, _Shown] = {}
        self._unconfirmed: set[str] = set()

    def connected(self) -> None:
        """A new connection begins, which lists every sandbox that is left."""
        self._unconfirmed = set(self._known)

    def missing(self) -> list[tuple[str, str]]:
        """The name and id of each sandbox that this connection has not listed."""
        return [(name, self._known[name].id) for name in sorted(self._unconfirmed)]

    def news(self, event: Event) -> list[Event]:
        """What the caller is to be told of an event."""
        if isinstance(event, Deleted | Unselected):
            if event.name in self._known and self._known[event.name].id == event.id:
                del self._known[event.name]
                self._unconfirmed.discard(event.name)
        elif isinstance(event, Unreadable) and event.name in self._known:
            self._known[event.name].status = None
            self._unconfirmed.discard(event.name)
        elif isinstance(event, Changed):
            status = event.status
            # Only a new connection's list repeats anything. What follows it is all news.
            is_listed_again = status.name in self._unconfirmed
            self._unconfirmed.discard(status.name)
            had = self._known.get(status.name)
            if had and had.id == status.id and is_listed_again and had.covers(status):
                return []
            self._known[status.name] = _Shown(status.id, status)
            if had and had.id != status.id:
                return [Deleted(name=status.name, id=had.id), event]
        return [event]
