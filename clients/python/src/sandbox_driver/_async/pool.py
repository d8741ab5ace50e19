"""Connections that wait for as long as the server lives, and no longer.

A call may rightly take days, so no timeout suits it. While a reply is awaited, the server's health
route is asked now and then, and the call fails once that has gone unanswered too.
"""

from __future__ import annotations

import math
import socket
import ssl
import time
from collections.abc import AsyncIterable, AsyncIterator, Iterable
from typing import Any

import httpcore
import httpx

from .. import _deadline
from .._endpoint import Endpoint
from .._wire import NETWORK_ERRORS
from .primitives import network

_PROBES = 3
_WRITE_PIECE = 256 << 10

# The kernel then notices a connection that died while the server lives, as in a NAT.
_KEEPALIVE = [(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)] + [
    (socket.IPPROTO_TCP, getattr(socket, option), 15)
    for option in ("TCP_KEEPIDLE", "TCP_KEEPALIVE", "TCP_KEEPINTVL")
    if hasattr(socket, option)
]


class AsyncPool(httpx.AsyncBaseTransport):
    """An httpx transport with such connections. It raises httpcore's errors."""

    def __init__(self, endpoint: Endpoint) -> None:
        self.patience = endpoint.patience
        self.interval = endpoint.patience / (2 * _PROBES)
        """How long a read waits before a probe, and how long that probe gets."""
        self._health = f"{endpoint.base}/health"
        self._answered_at = -math.inf
        self._pool = httpcore.AsyncConnectionPool(
            ssl_context=endpoint.tls,
            proxy=endpoint.proxy,
            uds=endpoint.socket,
            # With a limit, watches and long commands would keep a `kill` waiting.
            max_connections=None,
            keepalive_expiry=4,
            network_backend=_AsyncBackend(self),
        )

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        url = request.url
        reply = await self._pool.handle_async_request(
            httpcore.Request(
                request.method,
                httpcore.URL(
                    scheme=url.raw_scheme, host=url.raw_host, port=url.port, target=url.raw_path
                ),
                headers=request.headers.raw,
                content=request.stream,
                extensions=request.extensions,
            )
        )
        return httpx.Response(
            reply.status,
            headers=reply.headers,
            stream=_AsyncBody(reply),
            request=request,
            extensions=reply.extensions,
        )

    async def aclose(self) -> None:
        await self._pool.aclose()

    async def is_alive(self) -> bool:
        """Whether the server answers. One answer serves all the calls that wait."""
        if time.monotonic() - self._answered_at < self.interval:
            return True
        limits = dict.fromkeys(("connect", "read", "write"), self.interval)
        try:
            reply = await self._pool.request("GET", self._health, extensions={"timeout": limits})
        except NETWORK_ERRORS:
            return False
        if reply.status >= 500:
            return False
        self._answered_at = time.monotonic()
        return True


class _AsyncBody(httpx.AsyncByteStream):
    def __init__(self, reply: httpcore.Response) -> None:
        self._reply = reply

    def __aiter__(self) -> AsyncIterator[bytes]:
        assert isinstance(self._reply.stream, AsyncIterable)
        return aiter(self._reply.stream)

    async def aclose(self) -> None:
        await self._reply.aclose()


class _AsyncBackend(httpcore.AsyncNetworkBackend):
    def __init__(self, pool: AsyncPool) -> None:
        self._pool = pool
        self._network = network()

    async def connect_tcp(
        self,
        host: str,
        port: int,
        timeout: float | None = None,
        local_address: str | None = None,
        socket_options: Iterable[Any] | None = None,
    ) -> httpcore.AsyncNetworkStream:
        limit = _deadline.clamp(timeout or self._pool.patience)
        stream = await self._network.connect_tcp(host, port, limit, local_address, _KEEPALIVE)
        return _AsyncStream(stream, self._pool)

    async def connect_unix_socket(
        self, path: str, timeout: float | None = None, socket_options: Iterable[Any] | None = None
    ) -> httpcore.AsyncNetworkStream:
        limit = _deadline.clamp(timeout or self._pool.patience)
        return _AsyncStream(await self._network.connect_unix_socket(path, limit), self._pool)


class _AsyncStream(httpcore.AsyncNetworkStream):
    def __init__(self, stream: httpcore.AsyncNetworkStream, pool: AsyncPool) -> None:
        self._stream = stream
        self._pool = pool

    async def read(self, max_bytes: int, timeout: float | None = None) -> bytes:
        try:
            return await self._read(max_bytes, timeout or math.inf)
        except ssl.SSLError as error:
            raise httpcore.ReadError(error) from error

    async def _read(self, max_bytes: int, timeout: float) -> bytes:
        if timeout <= self._pool.patience:
            return await self._stream.read(max_bytes, _deadline.clamp(timeout))
        began = heard = time.monotonic()
        unanswered = 0
        while True:
            try:
                return await self._stream.read(max_bytes, _deadline.clamp(self._pool.interval))
            except httpcore.ReadTimeout:
                # The clock alone does not tell, since this process may be the one that was frozen.
                now = time.monotonic()
                is_dead = unanswered >= _PROBES and now - heard >= self._pool.patience
                if is_dead or now - began >= timeout or _deadline.has_passed():
                    raise
            unanswered += 1
            if await self._pool.is_alive():
                heard, unanswered = time.monotonic(), 0

    async def write(self, buffer: bytes, timeout: float | None = None) -> None:
        # A write that has timed out cannot be taken up again, so it gets one long wait. In pieces,
        # that is a limit on a stall and not on the whole upload.
        limit = timeout or 4 * self._pool.patience
        try:
            for start in range(0, len(buffer), _WRITE_PIECE):
                await self._stream.write(buffer[start : start + _WRITE_PIECE], limit)
        except ssl.SSLError as error:
            raise httpcore.WriteError(error) from error

    async def aclose(self) -> None:
        await self._stream.aclose()

    async def start_tls(
        self,
        ssl_context: ssl.SSLContext,
        server_hostname: str | None = None,
        timeout: float | None = None,
    ) -> httpcore.AsyncNetworkStream:
        limit = _deadline.clamp(timeout or self._pool.patience)
        stream = await self._stream.start_tls(ssl_context, server_hostname, limit)
        return _AsyncStream(stream, self._pool)

    def get_extra_info(self, info: str) -> Any:
        return self._stream.get_extra_info(info)
