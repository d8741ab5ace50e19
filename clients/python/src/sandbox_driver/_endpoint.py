"""Where the server is, and how to log in there."""

from __future__ import annotations

import ipaddress
import math
import os
import re
import ssl
import urllib.request
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import quote, unquote

import httpcore
import httpx

from .errors import InvalidInputError

_UNIX = "http+unix://"
_SCHEMES = ("http://", "https://", _UNIX)


@dataclass(frozen=True)
class Endpoint:
    """A client's settings, checked."""

    url: str
    """The server, for messages."""
    base: str
    """What a route's path is put behind."""
    socket: str | None
    patience: float
    """How many seconds the server may give no sign of life."""
    token: str | None = field(repr=False)
    tls: ssl.SSLContext | None = field(repr=False)
    proxy: httpcore.Proxy | None = field(repr=False)

    @classmethod
    def resolve(
        cls,
        url: str | None,
        token: str | None,
        ca_file: str | os.PathLike[str] | None,
        patience: float,
    ) -> Endpoint:
        """Takes what is not given from the environment."""
        if not 0 < patience < math.inf:
            raise InvalidInputError(f"the patience is {patience}: give a number of seconds above 0")
        url = _default_url() if url is None else url
        token = _token(os.environ.get("SANDBOX_TOKEN", "") if token is None else token)
        if url.lower().startswith(_UNIX):
            return cls(url, "http://localhost", _socket(url), patience, token, None, None)
        parsed = _http_url(url)
        base = str(parsed).rstrip("/")
        ca_file = ca_file or os.environ.get("SANDBOX_CA_FILE")
        tls = _tls(ca_file) if parsed.scheme == "https" else None
        return cls(base, base, None, patience, token, tls, _proxy(parsed))


def _default_url() -> str:
    runtime = os.environ.get("SANDBOX_RUNTIME", "").strip()
    if runtime.lower().startswith(_SCHEMES):
        return runtime
    state = os.environ.get("SANDBOX_STATE")
    if not state:
        states = os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state"
        state = os.path.join(states, "sandbox-driver")
    return _UNIX + quote(os.fsencode(os.path.abspath(os.path.join(state, "server.sock"))))


def _token(token: str) -> str | None:
    token = token.strip()
    if not re.fullmatch(r"[!-~]*", token):
        raise InvalidInputError("the token may have only printable ASCII characters, and no space")
    return token or None


def _socket(url: str) -> str:
    path = unquote(url[len(_UNIX) :], errors="surrogateescape")
    if not path.startswith("/") or "\0" in path or "?" in url or "#" in url:
        raise InvalidInputError(
            "write a socket's URL as http+unix:///absolute/path, with the path percent-encoded"
        )
    return path


def _http_url(url: str) -> httpx.URL:
    # No message quotes the URL, since one that is refused may hold a secret.
    if not url.lower().startswith(_SCHEMES):
        raise InvalidInputError("the server's URL must begin with " + ", or ".join(_SCHEMES))
    if "@" in url:
        raise InvalidInputError("the server's URL has a login in it: use a token, or SANDBOX_TOKEN")
    if "?" in url or "#" in url:
        raise InvalidInputError("the server's URL may have no query or fragment")
    try:
        parsed = httpx.URL(url)
    except (httpx.InvalidURL, UnicodeError):
        raise InvalidInputError("the server's URL has an invalid host, port or path") from None
    if not parsed.host or not 0 < (80 if parsed.port is None else parsed.port) < 65536:
        raise InvalidInputError("the server's URL needs a host, and a port from 1 to 65535 if any")
    return parsed


def _tls(ca_file: str | os.PathLike[str] | None) -> ssl.SSLContext:
    if not ca_file:
        return httpx.create_ssl_context()
    try:
        return ssl.create_default_context(cafile=ca_file)
    except OSError as error:
        raise InvalidInputError(f"cannot read the CA file {ca_file}: {error}") from None


def _is_local(host: str) -> bool:
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return f".{host.rstrip('.')}".endswith(".localhost")
    address = getattr(address, "ipv4_mapped", None) or address
    return address.is_loopback or address.is_unspecified


def _proxy(url: httpx.URL) -> httpcore.Proxy | None:
    if _is_local(url.host):
        return None
    proxies = urllib.request.getproxies()
    found = proxies.get(url.scheme) or proxies.get("all")
    if not found or urllib.request.proxy_bypass(url.netloc.decode()):
        return None
    try:
        proxy = httpx.Proxy(found if "://" in found else f"http://{found}")
    except (ValueError, httpx.InvalidURL):
        raise InvalidInputError(f"the environment's proxy for {url.scheme} is no URL") from None
    return httpcore.Proxy(str(proxy.url), auth=proxy.raw_auth)
