"""A watch that outlives its connections."""

from __future__ import annotations

import random
from collections.abc import AsyncGenerator
from contextlib import aclosing

from .. import _deadline
from .._wire import SILENCE, segment
from ..errors import NotFoundError, SandboxError, UnreachableError
from ..events import Blind, Event, Reported, Synced, Unselected, event_from_json
from ..models import Deleted
from .http import AsyncHttp
from .primitives import sleep

_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 5.0
_FINAL_KINDS = ("permission_denied", "invalid_input", "unsupported")


async def watch(http: AsyncHttp, name: str | None, selector: str | None) -> AsyncGenerator[Event]:
    """Fails if it cannot begin, or is refused later. Any other failure is a `Blind`."""
    reported, has_begun, pause = Reported(), False, _FIRST_PAUSE
    query = {"name": name, "selector": selector}
    while True:
        try:
            async with (
                http.open("GET", "/v1/events", query, silence=SILENCE) as reply,
                aclosing(http.events(reply, event_from_json)) as events,
            ):
                reported.connected()
                async for event in events:
                    has_begun = True
                    if isinstance(event, Synced):
                        pause = _FIRST_PAUSE
                        for missing in reported.missing():
                            for news in reported.news(await _fate(http, *missing, selector)):
                                yield news
                    for news in reported.news(event):
                        yield news
            raise UnreachableError(f"the server at {http.endpoint.url} has ended the watch")
        except SandboxError as error:
            if not has_begun or error.kind in _FINAL_KINDS:
                raise
            failure = error
        yield Blind(failure)
        await sleep(_deadline.clamp(pause * random.uniform(0.5, 1)))
        pause = min(2 * pause, _LONGEST_PAUSE)


async def _fate(http: AsyncHttp, name: str, id: str, selector: str | None) -> Deleted | Unselected:
    """What became of a sandbox that a new connection does not list."""
    if selector:
        try:
            path = f"/v1/sandboxes/{segment('sandbox name', name)}"
            if await http.call(lambda status: status["id"], "GET", path) == id:
                return Unselected(name, id)
        except NotFoundError:
            pass
    return Deleted(name=name, id=id)
