"""URLs, tokens and proxies."""

from __future__ import annotations

from pathlib import Path

import pytest

import sandbox_driver as sd
from sandbox_driver import Client, Status
from support import Reply, scripted, status_json


def test_the_default_socket_follows_the_environment(monkeypatch: pytest.MonkeyPatch) -> None:
    for name in ("SANDBOX_RUNTIME", "SANDBOX_STATE", "XDG_STATE_HOME"):
        monkeypatch.delenv(name, raising=False)
    for name, value, url in [
        ("HOME", "/h", "http+unix:///h/.local/state/sandbox-driver/server.sock"),
        ("XDG_STATE_HOME", "/x", "http+unix:///x/sandbox-driver/server.sock"),
        ("SANDBOX_STATE", "/a b?", "http+unix:///a%20b%3F/server.sock"),
        ("SANDBOX_RUNTIME", "podman", "http+unix:///a%20b%3F/server.sock"),
        ("SANDBOX_RUNTIME", "http://localhost:1/under/", "http://localhost:1/under"),
    ]:
        monkeypatch.setenv(name, value)
        assert Client().url == url


@pytest.mark.parametrize(
    ("url", "why"),
    [
        ("http://user:hunter2@localhost", "login"),
        ("http://user:hunter2/x@localhost", "login"),
        ("http://localhost/?token=hunter2", "query"),
        ("http://localhost:hunter2", "port"),
        ("http://localhost:70000", "port"),
        ("http://", "host"),
        ("hunter2:7070", "must begin with"),
        ("http+unix://hunter2", "absolute"),
    ],
)
def test_a_bad_url_is_refused_and_not_quoted(url: str, why: str) -> None:
    with pytest.raises(sd.InvalidInputError, match=why) as raised:
        Client(url)
    assert "hunter2" not in str(raised.value)


def test_a_bad_token_or_authority_is_refused(tmp_path: Path) -> None:
    with pytest.raises(sd.InvalidInputError, match="token") as raised:
        Client("http://localhost", "hunter2\r\nx: y")
    assert "hunter2" not in str(raised.value)
    with pytest.raises(sd.InvalidInputError, match=r"absent\.pem"):
        Client("https://localhost", ca_file=tmp_path / "absent.pem")


def test_a_missing_socket_is_unreachable_and_named(socket_path: Path) -> None:
    client = Client(f"http+unix://{socket_path}")
    with client, pytest.raises(sd.UnreachableError, match=str(socket_path)):
        client.status("web")
    with pytest.raises(sd.InvalidInputError, match="closed"):
        client.status("web")


def test_a_name_never_leads_to_another_route() -> None:
    with scripted(lambda _: Reply(200, None)) as server, Client(f"{server.url}/under/") as client:
        box = client.sandbox(Status.from_json(status_json()))
        for name in ("", ".", "..", "a/b", "../../gc", "a\\b"):
            for call in (client.delete, client.volume, box.remove_command):
                with pytest.raises(sd.InvalidInputError, match="not a valid"):
                    call(name)
        for name in ("a?b", "a#b", "%2e%2e", "a b\r\né"):
            client.delete(name)
    encoded = ["a%3Fb", "a%23b", "%252e%252e", "a%20b%0D%0A%C3%A9"]
    assert server.requests == [f"DELETE /under/v1/sandboxes/{name}" for name in encoded]


def test_a_proxy_is_used_only_for_another_host(monkeypatch: pytest.MonkeyPatch) -> None:
    with scripted(lambda _: Reply(200, [])) as proxy, scripted(lambda _: Reply(200, [])) as local:
        monkeypatch.setenv("http_proxy", proxy.url)
        monkeypatch.setenv("no_proxy", "other.invalid")
        # The proxy answers for that name, which is never looked up.
        for url in (local.url, "http://server.invalid"):
            with Client(url, "token") as client:
                assert client.list() == []
    assert local.requests == ["GET /v1/sandboxes"]
    assert proxy.requests == ["GET http://server.invalid/v1/sandboxes"]
