"""What a watch yields, and how it catches up after a lost connection."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, TypeAlias

from .errors import SandboxError, error_from_json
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


Event: TypeAlias = Changed | Synced | Deleted | Unselected | Blind


def event_from_json(body: dict[str, Any]) -> Event | None:
    """An event of `/v1/events`, or `None` for one from a later server."""
    match body.get("event"):
        case "status":
            return Changed(Status.from_json(body["status"]))
        case "synced":
            return Synced()
        case "deleted":
            return Deleted.from_json(body)
        case "unselected":
            return Unselected(body["name"], body["id"])
        case "error":
            return Blind(error_from_json(body["error"]))
    return None


class Reported:
    """What a watch has told its caller, so that a new connection adds only what has changed."""

    def __init__(self) -> None:
        self._known: dict[str, tuple[str, int]] = {}
        self._unconfirmed: set[str] = set()

    def connected(self) -> None:
        """A new connection begins, which lists every sandbox that is left."""
        self._unconfirmed = set(self._known)

    def missing(self) -> list[tuple[str, str]]:
        """The name and id of each sandbox that this connection has not listed."""
        return [(name, self._known[name][0]) for name in sorted(self._unconfirmed)]

    def news(self, event: Event) -> list[Event]:
        """What the caller is to be told of an event."""
        if isinstance(event, Deleted | Unselected):
            if event.name in self._known and self._known[event.name][0] == event.id:
                del self._known[event.name]
                self._unconfirmed.discard(event.name)
        elif isinstance(event, Changed):
            status = event.status
            self._unconfirmed.discard(status.name)
            had_id, had_revision = self._known.get(status.name, (status.id, -1))
            if had_id == status.id and status.revision <= had_revision:
                return []
            self._known[status.name] = (status.id, status.revision)
            if had_id != status.id:
                return [Deleted(name=status.name, id=had_id), event]
        return [event]
