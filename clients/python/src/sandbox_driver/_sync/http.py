# Generated from _async/http.py by tools/generate.py. Do not edit.
"""Calls over HTTP, each of which ends in a result or a `SandboxError`."""

from __future__ import annotations

import json
from collections.abc import Callable, Generator, Iterable, Mapping
from contextlib import contextmanager
from typing import Any, TypeVar

import httpx

from .. import _wire
from .._decode import MALFORMED
from .._endpoint import Endpoint
from ..errors import InvalidInputError
from .pool import Pool

T = TypeVar("T")

_ERROR_BYTES = 1 << 20


class Http:
    """The connections to one server. It follows no redirect, and sends no call twice."""

    def __init__(self, endpoint: Endpoint) -> None:
        self.endpoint = endpoint
        # httpx's client would add only cookies, logins and redirects, and time to each call.
        self._pool = Pool(endpoint)
        self._is_closed = False
        self._headers = {"user-agent": "sandbox-driver-python"}
        if endpoint.token:
            self._headers["authorization"] = f"Bearer {endpoint.token}"

    def close(self) -> None:
        self._is_closed = True
        self._pool.close()

    @contextmanager
    def open(
        self,
        method: str,
        path: str,
        query: Mapping[str, Any] | None = None,
        *,
        body: Mapping[str, Any] | None = None,
        content: bytes | Iterable[bytes] | None = None,
        headers: Mapping[str, str] | None = None,
        silence: float | None = None,
    ) -> Generator[httpx.Response]:
        """Gives a reply that is a success, with its body still to be read."""
        url, changes = self.endpoint.url, method != "GET"
        if self._is_closed:
            raise InvalidInputError("the client is closed")
        headers = {**self._headers, **(headers or {})}
        if body is not None:
            content, headers["content-type"] = _wire.dump(body), "application/json"
        elif content is not None:
            headers["content-type"] = _wire.BYTES if isinstance(content, bytes) else _wire.TAR
        try:
            request = httpx.Request(
                method,
                self.endpoint.base + _wire.target(path, query),
                headers=headers,
                content=content,
                extensions={"timeout": {"read": silence}},
            )
        except httpx.InvalidURL as error:
            raise InvalidInputError(f"cannot send the request: {error}") from None
        try:
            reply = self._pool.handle_request(request)
            try:
                if reply.status_code >= 300:
                    raise _wire.refusal(url, reply.status_code, _start_of(reply), changes)
                yield reply
            finally:
                reply.close()
        except (*_wire.NETWORK_ERRORS, httpx.DecodingError) as error:
            raise _wire.lost(url, error, changes) from error

    def call(
        self,
        read: Callable[[Any], T],
        method: str,
        path: str,
        query: Mapping[str, Any] | None = None,
        *,
        body: Mapping[str, Any] | None = None,
        content: Iterable[bytes] | None = None,
    ) -> T:
        """A call that gives JSON."""
        with self.open(method, path, query, body=body, content=content) as reply:
            text = reply.read()
        try:
            return read(json.loads(text))
        except MALFORMED as error:
            raise _wire.foreign(self.endpoint.url, "another body", method != "GET") from error

    def do(
        self,
        method: str,
        path: str,
        query: Mapping[str, Any],
        content: bytes | Iterable[bytes] | None = None,
    ) -> None:
        """A call that gives nothing."""
        with self.open(method, path, query, content=content) as reply:
            if reply.status_code != 204:
                raise _wire.foreign(self.endpoint.url, f"the status {reply.status_code}", True)
            reply.read()

    def expect(self, reply: httpx.Response, media_type: str) -> None:
        """Refuses a body of another type, such as a proxy's login page."""
        found = reply.headers.get("content-type", "").partition(";")[0].strip()
        if found != media_type:
            changes = reply.request.method != "GET"
            raise _wire.foreign(self.endpoint.url, f"the content type {found[:80]!r}", changes)

    def events(
        self, reply: httpx.Response, read: Callable[[dict[str, Any]], T | None]
    ) -> Generator[T]:
        """The server-sent events of a reply, without those of which `read` makes nothing."""
        self.expect(reply, "text/event-stream")
        parser, changes = _wire.EventParser(), reply.request.method != "GET"
        for chunk in reply.iter_bytes():
            try:
                for body in parser.feed(chunk):
                    if (event := read(body)) is not None:
                        yield event
            except MALFORMED as error:
                raise _wire.foreign(self.endpoint.url, "a malformed event", changes) from error


def _start_of(reply: httpx.Response) -> bytes:
    body = b""
    for chunk in reply.iter_bytes():
        body += chunk
        if len(body) > _ERROR_BYTES:
            break
    return body
