# Generated from _async/handle.py by tools/generate.py. Do not edit.
"""What every part of a sandbox's handle has: its identity, and the calls that only look."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Generator
from contextlib import closing
from datetime import datetime
from typing import Any, TypeVar, cast

from .. import _deadline, _verdicts
from .._decode import list_of
from .._wire import SILENCE, segment
from ..errors import (
    ConflictError,
    NotFoundError,
    RuntimeFailedError,
    SandboxError,
    TimedOutError,
    UnreachableError,
    error_from_json,
)
from ..events import Blind, Changed, Synced, Unreadable
from ..models import Deleted, Exit, Stats, Status
from ..output import Output
from ..specs import Spec
from .http import Http
from .watch import watch

T = TypeVar("T")


class Handle:
    """One sandbox, by its id. No call reaches a later sandbox of the same name."""

    def __init__(self, http: Http, status: Status) -> None:
        self._http = http
        self._path = f"/v1/sandboxes/{segment('sandbox name', status.name)}"
        self._first_status = status
        self.name = status.name
        self.id = status.id

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name} {self.id}>"

    def _options(self, **options: Any) -> dict[str, Any]:
        return {**options, "if_id": self.id}

    def status(self) -> Status:
        """The status now. An unreachable runtime is a phase or a condition here, not an error."""
        status = self._http.call(Status.from_json, "GET", self._path)
        if status.id != self.id:
            message = f"{self.name} is the sandbox {status.id}, not {self.id!r}"
            raise ConflictError(message, permanent=True)
        return status

    # The routes of `history`, `spec` and `logs` take no id. An id never comes back, so the answer
    # was about this sandbox if the name still has its id afterwards.

    def history(self) -> list[Exit]:
        """The ends of its runs, oldest first."""
        exits = self._http.call(list_of(Exit.from_json), "GET", f"{self._path}/history")
        self.status()
        return exits

    def spec(self) -> Spec:
        """The spec that it runs, secrets included. `replace` takes it back."""
        spec = self._http.call(dict, "GET", f"{self._path}/spec")
        self.status()
        return cast(Spec, spec)

    def stats(self, *, container: str | None = None) -> Stats:
        """What its live workloads use, or one container."""
        query = self._options(container=container)
        return self._http.call(Stats.from_json, "GET", f"{self._path}/stats", query)

    def logs(
        self,
        *,
        container: str | None = None,
        tail: int | None = None,
        since: datetime | None = None,
        follow: bool = False,
        timestamps: bool = False,
    ) -> Generator[Output]:
        """What a container has written in all its runs, and with `follow` until its task ends."""
        query = {
            "container": container,
            "tail": tail,
            "since": since and since.astimezone().isoformat(),
            "follow": follow,
            "timestamps": timestamps,
        }
        with (
            self._http.open("GET", f"{self._path}/logs", query, silence=SILENCE) as reply,
            closing(self._http.events(reply, _log_event)) as events,
        ):
            self.status()
            for event in events:
                if isinstance(event, SandboxError):
                    raise event
                if not isinstance(event, Output):
                    return
                yield event
        raise UnreachableError(f"the log of {self.name} was cut off")

    def watch(self) -> Generator[Status]:
        """Its status now and at each change, until it is deleted.

        While the server cannot be asked, or its answer cannot be read, the phase is `unknown` and
        a condition says why.
        """
        last, is_listed, is_blind = self._first_status, False, False
        with closing(watch(self._http, self.name, None)) as events:
            for event in events:
                if isinstance(event, Changed) and event.status.id == self.id:
                    last, is_listed = event.status, True
                    if not is_blind:
                        yield last
                elif isinstance(event, Unreadable):
                    last, is_listed = _verdicts.unknown(last, event.error), True
                    if not is_blind:
                        yield last
                elif isinstance(event, Blind) and not is_blind:
                    is_blind = True
                    yield _verdicts.unknown(last, event.error)
                elif isinstance(event, Deleted) and event.id == self.id:
                    return
                elif isinstance(event, Synced):
                    if not is_listed:
                        return
                    if is_blind:
                        is_blind = False
                        yield last

    def wait_for(self, verdict: Callable[[Status], T | None], timeout: float | None = None) -> T:
        """Waits until `verdict` gives something other than `None` or `False` for its status.

        Raises `TimedOutError` after `timeout` seconds, and `NotFoundError` if it is deleted.
        """
        deadline = math.inf if timeout is None else time.monotonic() + timeout
        seen, blind, unreadable = None, "", ""
        with closing(watch(self._http, self.name, None)) as events:
            while time.monotonic() < deadline:
                try:
                    with _deadline.until(deadline):
                        event = next(events)
                except UnreachableError:
                    if time.monotonic() < deadline:
                        raise
                    break
                if isinstance(event, Changed) and event.status.id == self.id:
                    seen, found, unreadable = event.status, verdict(event.status), ""
                    if found is not None and found is not False:
                        return found
                elif isinstance(event, Unreadable):
                    if seen is None:
                        raise event.error
                    unreadable = f"; {event.error}"
                elif isinstance(event, Blind) and time.monotonic() < deadline:
                    blind = f"; the watch fails: {event.error}"
                elif isinstance(event, Synced) and seen:
                    blind = ""
                elif isinstance(event, Synced) or (
                    isinstance(event, Deleted) and event.id == self.id
                ):
                    raise NotFoundError(f"the sandbox {self.name} has been deleted")
        state = _verdicts.describe(seen) if seen else "unknown"
        raise TimedOutError(
            f"gave up waiting for {self.name} after {timeout} s: it is {state}{unreadable}{blind}"
        )

    def wait_ready(self, timeout: float | None = 60) -> Status:
        """Waits until it is ready.

        Raises `WrongPhaseError` at once if it has ended and nothing is going to bring it back.
        """
        return self.wait_for(_verdicts.if_ready, timeout)

    def wait_exit(self, timeout: float | None = None) -> Exit:
        """Waits for the end of the current run, or of the first if it has never been started."""
        awaited = _verdicts.RunEnd()
        status = self.wait_for(awaited, timeout)
        # A sandbox that is being deleted may have no history by now.
        end = awaited.among(status.exit, status.last_exit) or awaited.among(*self.history())
        if end is None:
            raise RuntimeFailedError(f"run {awaited.run} of {self.name} is not in its history")
        return end


def _log_event(body: dict[str, Any]) -> Output | SandboxError | str | None:
    match body.get("event"):
        case "output":
            return Output.from_json(body)
        case "error":
            return error_from_json(body["error"])
        case "end":
            return "end"
    return None
