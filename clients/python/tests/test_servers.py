"""Real servers that are reached in other ways, and that die or freeze."""

from __future__ import annotations

import os
import signal
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import anyio
import pytest
import trustme

import sandbox_driver as sd
from sandbox_driver import AsyncClient, Client, Sandbox
from support import image, serve, unique

TOKEN = "a-token-that-is-long-enough-0123456789"


def test_the_default_is_the_socket_in_the_state_folder(
    box: Sandbox, socket_path: Path, monkeypatch: pytest.MonkeyPatch
) -> None:
    with serve(f"unix://{socket_path}") as server:
        monkeypatch.setenv("SANDBOX_RUNTIME", "docker")
        monkeypatch.setenv("SANDBOX_STATE", str(socket_path.parent))
        with Client() as client:
            assert client.url == server.url
            with client.get(box.name).spawn(["echo", "hello"]) as process:
                assert process.communicate().stdout == "hello\n"


def test_tls_needs_the_right_authority_and_each_tenant_its_token(
    box: Sandbox, tmp_path: Path, monkeypatch: pytest.MonkeyPatch
) -> None:
    authority = trustme.CA()
    certificate = authority.issue_cert("127.0.0.1")
    ca, cert, key, tokens = (tmp_path / name for name in ("ca", "cert", "key", "tokens"))
    authority.cert_pem.write_to_path(ca)
    certificate.cert_chain_pems[0].write_to_path(cert)
    certificate.private_key_pem.write_to_path(key)
    tokens.write_text(f"{TOKEN}\n{TOKEN}-alice alice\n")
    options = ("--token-file", tokens, "--tls-cert", cert, "--tls-key", key)
    with serve("127.0.0.1:0", *options) as server:
        with Client(server.url, TOKEN) as client, pytest.raises(sd.UnreachableError) as raised:
            client.delete(unique())
        assert "CERTIFICATE_VERIFY_FAILED" in raised.value.message
        assert not raised.value.outcome_unknown
        with Client(server.url, "wrong", ca) as client, pytest.raises(sd.PermissionDeniedError):
            next(client.watch())
        with Client(server.url, f"{TOKEN}-alice", ca) as client, pytest.raises(sd.NotFoundError):
            client.get(box.name)

        monkeypatch.setenv("SANDBOX_RUNTIME", server.url)
        monkeypatch.setenv("SANDBOX_TOKEN", f" {TOKEN}\r\n")
        monkeypatch.setenv("SANDBOX_CA_FILE", str(ca))
        with Client() as client:
            data = os.urandom(3 << 20)
            assert client.get(box.name).exec(["cat"], input=data).stdout_bytes == data


def until_synced(events: Iterator[sd.Event]) -> list[tuple[str, str]]:
    """The kind of each event and the id that it is about."""
    seen: list[tuple[str, str]] = []
    for event in events:
        if isinstance(event, sd.Synced):
            return seen
        if isinstance(event, sd.Changed):
            seen.append(("Changed", event.status.id))
        elif not isinstance(event, sd.Blind):
            assert not isinstance(event, sd.Unreadable)
            seen.append((type(event).__name__, event.id))
    raise AssertionError("the watch has ended")


def test_a_watch_catches_up_on_what_happened_while_its_server_was_dead(
    client: Client, socket_path: Path
) -> None:
    team = unique()
    same, changed, deleted, relabelled, reborn = boxes = [
        client.create(image(), labels={"team": team}) for _ in range(5)
    ]
    with serve(f"unix://{socket_path}") as server, Client(server.url) as watcher:
        events = watcher.watch(selector=f"team={team}")
        statuses = watcher.get(same.name).watch()
        assert sorted(until_synced(events)) == sorted(("Changed", box.id) for box in boxes)
        first = next(statuses)
        server.kill()
        assert isinstance(next(events), sd.Blind)
        blind = next(statuses)
        assert (blind.phase, blind.ready, blind.remedy) == ("unknown", False, "wait")
        assert blind.last_known and blind.last_known.phase == "created"

        changed.label({"more": "1"})
        deleted.delete()
        relabelled.label({"team": "other"})
        reborn.delete()
        second = client.create(image(), name=reborn.name, labels={"team": team})
        with serve(f"unix://{socket_path}"), closing(events), second, changed, relabelled:
            assert sorted(until_synced(events)) == sorted(
                [
                    ("Changed", changed.id),
                    ("Deleted", deleted.id),
                    ("Unselected", relabelled.id),
                    ("Deleted", reborn.id),
                    ("Changed", second.id),
                ]
            )
            assert next(statuses) == first
            same.delete()
            assert all(status.id == same.id for status in statuses)


def test_calls_that_a_dying_server_cuts_off_have_an_unknown_outcome(
    box: Sandbox, socket_path: Path
) -> None:
    fifo = f"/tmp/{unique()}"
    assert box.exec(["mkfifo", fifo]).ok
    with (
        serve(f"unix://{socket_path}") as server,
        Client(server.url) as client,
        ThreadPoolExecutor() as threads,
    ):
        own = client.get(box.name)
        with own.spawn(["sleep", "600"]) as process:
            running = threads.submit(own.exec, ["sh", "-c", f"echo >{fifo}; sleep 600"])
            assert box.exec(["cat", fifo]).ok
            server.kill()
            for wait in (running.result, process.wait, process.read, process.kill):
                with pytest.raises(sd.UnreachableError) as lost:
                    wait()
                assert lost.value.outcome_unknown and lost.value.retryable
        with pytest.raises(sd.UnreachableError) as refused:
            own.stop()
        assert not refused.value.outcome_unknown


def test_a_call_outlasts_the_patience_unless_its_server_is_frozen(
    box: Sandbox, socket_path: Path
) -> None:
    with serve(f"unix://{socket_path}") as server, Client(server.url, patience=1.5) as client:
        own = client.get(box.name)

        async def in_async(command: list[str]) -> sd.ExecOutput:
            async with AsyncClient(server.url, patience=1.5) as client:
                return await client.sandbox(status).exec(command)

        status = own.status()
        with ThreadPoolExecutor() as threads:
            other = threads.submit(anyio.run, in_async, ["sleep", "2"])
            assert own.exec(["sleep", "2"]).ok and other.result().ok

            server.process.send_signal(signal.SIGSTOP)
            os.waitpid(server.process.pid, os.WUNTRACED)
            calls = [
                threads.submit(anyio.run, in_async, ["true"]),
                threads.submit(own.exec, ["true"]),
            ]
            with pytest.raises(sd.TimedOutError):
                own.wait_ready(timeout=0.1)
            for call in calls:
                with pytest.raises(sd.UnreachableError, match="silent") as raised:
                    call.result()
                assert raised.value.outcome_unknown
