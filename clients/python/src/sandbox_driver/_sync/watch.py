# Generated from _async/watch.py by tools/generate.py. Do not edit.
"""A watch that outlives its connections."""

from __future__ import annotations

import random
from collections.abc import Generator
from contextlib import closing

from .. import _deadline
from .._wire import SILENCE, segment
from ..errors import NotFoundError, SandboxError, UnreachableError
from ..events import Blind, Event, Reported, Synced, Unselected, event_from_json
from ..models import Deleted
from .http import Http
from .primitives import sleep

_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 5.0
_FINAL_KINDS = ("permission_denied", "invalid_input", "unsupported")


def watch(http: Http, name: str | None, selector: str | None) -> Generator[Event]:
    """Fails if it cannot begin, or is refused later. Any other failure is a `Blind`."""
    reported, has_begun, pause = Reported(), False, _FIRST_PAUSE
    query = {"name": name, "selector": selector}
    while True:
        try:
            with (
                http.open("GET", "/v1/events", query, silence=SILENCE) as reply,
                closing(http.events(reply, event_from_json)) as events,
            ):
                reported.connected()
                for event in events:
                    has_begun = True
                    if isinstance(event, Synced):
                        pause = _FIRST_PAUSE
                        for missing in reported.missing():
                            for news in reported.news(_fate(http, *missing, selector)):
                                yield news
                    for news in reported.news(event):
                        yield news
            raise UnreachableError(f"the server at {http.endpoint.url} has ended the watch")
        except SandboxError as error:
            if not has_begun or error.kind in _FINAL_KINDS:
                raise
            failure = error
        yield Blind(failure)
        sleep(_deadline.clamp(pause * random.uniform(0.5, 1)))
        pause = min(2 * pause, _LONGEST_PAUSE)


def _fate(http: Http, name: str, id: str, selector: str | None) -> Deleted | Unselected:
    """What became of a sandbox that a new connection does not list."""
    if selector:
        try:
            path = f"/v1/sandboxes/{segment('sandbox name', name)}"
            if http.call(lambda status: status["id"], "GET", path) == id:
                return Unselected(name, id)
        except NotFoundError:
            pass
    return Deleted(name=name, id=id)
