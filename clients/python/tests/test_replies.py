"""Replies that today's server does not give: a proxy's, a broken one, and a later server's."""

from __future__ import annotations

import asyncio
import json
import logging
import pickle
from collections.abc import Callable
from datetime import datetime, timezone
from itertools import islice
from pathlib import Path
from typing import Any

import pytest

import sandbox_driver as sd
from sandbox_driver import Client, Status
from support import ROOT, Reply, events, exit_json, failure, scripted, status_json

WEB = Status.from_json(status_json())
FOREIGN = {
    "404": Reply(404, b"<html>Not Found</html>"),
    "404 with other JSON": Reply(404, {"error": "not_found"}),
    "502": Reply(502, b""),
    "redirect": Reply(307, b"", {"location": "/elsewhere"}),
    "login page": Reply(200, b"<html>Log in</html>", {"content-type": "text/html"}),
    "other JSON": Reply(200, {"hello": 1}),
    "short body": Reply(200, b"{", {"content-length": "100"}),
    "none": None,
}


@pytest.mark.parametrize("reply", FOREIGN.values(), ids=FOREIGN)
def test_a_foreign_reply_says_nothing_about_a_sandbox(reply: Reply | None) -> None:
    with scripted(lambda _: reply) as server, Client(server.url) as client:
        box = client.sandbox(WEB)
        calls: list[tuple[Callable[[], object], bool]] = [
            (box.status, False),
            (client.list, False),
            (lambda: box.read_file("/a"), False),
            (lambda: list(box.copy_out("/a")), False),
            (lambda: list(box.logs()), False),
            (lambda: next(client.watch()), False),
            (lambda: box.dial(80).__enter__(), False),
            (box.delete, True),
            (lambda: box.exec(["true"]), True),
            (lambda: box.write_file("/a", ""), True),
            (lambda: client.run("busybox"), True),
        ]
        for call, changes in calls:
            with pytest.raises(sd.UnreachableError) as raised:
                call()
            assert raised.value.outcome_unknown == changes
        assert "the sandbox sandbox-" in str(raised.value)
    # No call was sent twice, and no redirect followed.
    changing = [request for request in server.requests if not request.startswith("GET")]
    assert changing.pop().startswith("DELETE /v1/sandboxes/sandbox-")
    assert len(changing) == sum(changes for _, changes in calls)


def test_a_bare_refusal_is_permission_denied() -> None:
    with (
        scripted(lambda _: Reply(403, b"")) as server,
        Client(server.url) as client,
        pytest.raises(sd.PermissionDeniedError),
    ):
        client.list()


def test_streams_that_break_off_are_errors() -> None:
    def answer(request: str) -> Reply:
        if "/archive" in request:
            return Reply(200, b"tar", {"content-type": "application/x-tar", "content-length": "9"})
        piece = {"event": "output", "stream": "stdout", "text": "one"}
        return events(piece) if "/logs" in request else Reply(200, status_json())

    with scripted(answer) as server, Client(server.url) as client:
        archive, log = client.sandbox(WEB).copy_out("/a"), client.sandbox(WEB).logs()
        assert (next(archive), next(log).data) == (b"tar", b"one")
        for stream in (archive, log):
            with pytest.raises(sd.UnreachableError):
                next(stream)


def test_each_kind_of_the_schema_has_a_class_and_a_later_one_keeps_its_word() -> None:
    schemas = json.loads((ROOT / "schema/openapi.json").read_bytes())["components"]["schemas"]
    kinds = [each["const"] for each in schemas["ErrorKind"]["oneOf"]]
    raised = {}
    with (
        scripted(
            lambda request: Reply(
                500, {"error": {"kind": request.split("/")[-1], "message": "m", "later": 1}}
            )
        ) as server,
        Client(server.url) as client,
    ):
        for kind in [*kinds, "later"]:
            with pytest.raises(sd.SandboxError) as error:
                client.status(kind)
            raised[kind] = pickle.loads(pickle.dumps(error.value))
    assert all(error.kind == kind for kind, error in raised.items())
    assert {k for k, error in raised.items() if type(error) is sd.SandboxError} == {
        "other",
        "later",
    }
    assert {k for k, e in raised.items() if e.retryable} == {"unreachable", "timeout", "conflict"}


def test_a_later_servers_words_fields_and_events_are_tolerated() -> None:
    later = status_json(phase="migrating", exit=exit_json("eaten"), colour="a\u2028b")
    stream = events({"event": "later"}, {"event": "status", "status": later}, {"event": "synced"})
    with scripted(lambda _: stream) as server, Client(server.url) as client:
        changed, synced = islice(client.watch(), 2)
    assert isinstance(changed, sd.Changed) and synced == sd.Synced()
    status = changed.status
    assert (status.phase, status.raw["colour"]) == ("migrating", "a\u2028b")
    assert status.exit and status.exit.cause == "eaten"
    assert status.exit.at == datetime(2026, 1, 2, 3, 4, 5, 123456, timezone.utc)


def test_a_watch_outlives_failures_but_not_a_refusal() -> None:
    web, synced = {"event": "status", "status": status_json()}, {"event": "synced"}
    failing = {"event": "error", "error": {"kind": "store", "message": "it is locked"}}
    # The server's own watch catches up without listing again, so that `synced` deletes nothing.
    replies = [events(web, synced, failing, synced), Reply(404, b""), events(synced), Reply(401)]
    seen: list[str] = []
    with (
        scripted(lambda _: replies.pop(0)) as server,
        Client(server.url) as client,
        pytest.raises(sd.PermissionDeniedError),
    ):
        seen.extend(type(event).__name__ for event in client.watch())
    assert " ".join(seen) == "Changed Synced Blind Synced Blind Blind Deleted Synced Blind"


SYNCED = {"event": "synced"}


def changed(name: str = "web", **fields: Any) -> dict[str, Any]:
    return {"event": "status", "status": status_json(name, **fields)}


def watched(*replies: Reply, selector: str | None = None) -> list[str]:
    """What a watch makes of these replies, without the `Blind` at the end of each stream."""
    left, seen = [*replies, Reply(401)], []
    with (
        scripted(lambda _: left.pop(0)) as server,
        Client(server.url) as client,
        pytest.raises(sd.PermissionDeniedError),
    ):
        for event in client.watch(selector=selector):
            if isinstance(event, sd.Changed):
                seen.append(f"{event.status.name} {event.status.revision} {event.status.phase}")
            elif not isinstance(event, sd.Blind):
                seen.append(f"{type(event).__name__} {getattr(event, 'name', '')}".strip())
    return seen


def test_a_watch_skips_only_what_a_new_connection_repeats() -> None:
    running, unknown = changed(revision=2), changed(revision=2, phase="unknown")
    assert watched(
        events(running, SYNCED, unknown, unknown),
        events(unknown, SYNCED),
        events(changed(revision=1), SYNCED),
        events(running, SYNCED),
    ) == [
        *("web 2 running", "Synced", "web 2 unknown", "web 2 unknown"),
        *("Synced", "Synced"),
        *("web 2 running", "Synced"),
    ]


def test_an_unreadable_status_costs_no_other_event_and_is_no_deletion() -> None:
    assert watched(
        events(changed(), SYNCED),
        events(changed("a"), changed(exit=5), {"event": "status"}, changed("z"), SYNCED),
        events(changed("a"), changed(), changed("z"), SYNCED, changed("b"), "no object"),
    ) == [
        *("web 1 running", "Synced"),
        *("a 1 running", "Unreadable web", "Unreadable None", "z 1 running", "Synced"),
        *("web 1 running", "Synced", "b 1 running"),
    ]


def test_an_unreadable_sandbox_can_leave_a_selection() -> None:
    replies = events(changed(), SYNCED), events(SYNCED), Reply(200, status_json(exit=5))
    assert watched(*replies, selector="a")[2:] == ["Unselected web", "Synced"]


def test_a_handle_does_not_take_an_unreadable_status_for_a_deletion() -> None:
    bad = changed(exit=5)
    replies = [
        events(bad, SYNCED, changed()),
        events(bad, SYNCED),
        events(changed(ready=False), SYNCED, bad, changed(revision=2)),
    ]
    with scripted(lambda _: replies.pop(0)) as server, Client(server.url) as client:
        box = client.sandbox(WEB)
        assert [status.phase for status in islice(box.watch(), 2)] == ["unknown", "running"]
        with pytest.raises(sd.UnreachableError, match="cannot read the status of web"):
            box.wait_ready()
        assert box.wait_ready().revision == 2


@pytest.mark.parametrize(
    ("fields", "comes_back"),
    [
        ({"restart": "never", "exit": exit_json("oom_killed")}, False),
        ({"restart": "on-interruption", "exit": exit_json("oom_killed")}, False),
        ({"restart": "on-interruption", "exit": exit_json("host_restart")}, True),
        ({"restart": "on-failure", "exit": exit_json("exited", 1)}, True),
        ({"restart": "on-failure", "exit": exit_json("exited", 0)}, False),
        ({"restart": "always", "exit": exit_json("exited", 0)}, True),
        ({"restart": "always", "exit": exit_json("exited", 1), "desired": "stopped"}, False),
        ({"operation": {"kind": "restart", "abandoned": False}}, True),
    ],
)
def test_wait_ready_waits_only_for_what_will_come_back(
    fields: dict[str, Any], comes_back: bool
) -> None:
    statuses = [status_json(phase="exited", ready=False, **fields), status_json(revision=2)]
    stream = events(*({"event": "status", "status": status} for status in statuses))
    with scripted(lambda _: stream) as server, Client(server.url) as client:
        if comes_back:
            assert client.sandbox(WEB).wait_ready().revision == 2
        else:
            with pytest.raises(sd.WrongPhaseError):
                client.sandbox(WEB).wait_ready()


def test_wait_exit_finds_a_run_that_the_watch_skipped_in_the_history() -> None:
    later = status_json(revision=9, run=3, last_exit=exit_json("exited", 2, run=2))

    def answer(request: str) -> Reply:
        if "/events" in request:
            return events(*({"event": "status", "status": s} for s in (status_json(), later)))
        return Reply(200, [exit_json("oom_killed")] if "/history" in request else later)

    with scripted(answer) as server, Client(server.url) as client:
        assert client.sandbox(WEB).wait_exit().cause == "oom_killed"


def test_run_waits_out_a_late_start_and_deletes_what_it_cannot_wait_for() -> None:
    starting = status_json(phase="starting", ready=False)
    statuses = ({"event": "status", "status": s} for s in (starting, status_json(revision=2)))
    replies = [Reply(201, starting), events(*statuses), Reply(201, starting), None, Reply(200)]
    with scripted(lambda _: replies.pop(0)) as server, Client(server.url) as client:
        assert client.run("busybox").name == "web"
        assert server.requests[-1] == "GET /v1/events?name=web"
        with pytest.raises(sd.UnreachableError):
            client.run("busybox")
    assert server.requests[-1] == "DELETE /v1/sandboxes/web?if_id=1"


DELETED = Reply(200, {"name": "any", "id": "1"})


@pytest.mark.parametrize(
    ("name", "replies", "is_named"),
    [
        (None, [failure("timeout"), DELETED], False),
        (None, [failure("timeout"), Reply(200)], False),
        (None, [failure("timeout"), failure("unreachable")], True),
        (None, [None, DELETED], False),
        (None, [None, Reply(200)], True),
        (None, [failure("start_failed")], False),
        ("web", [failure("timeout")], True),
        ("web", [None], True),
    ],
)
def test_a_failed_run_deletes_or_names_what_the_server_may_have_kept(
    name: str | None, replies: list[Reply | None], is_named: bool
) -> None:
    left = list(replies)
    spec: dict[str, Any] = {"name": name} if name else {}
    with (
        scripted(lambda _: left.pop(0)) as server,
        Client(server.url) as client,
        pytest.raises(sd.SandboxError) as raised,
    ):
        client.run("busybox", **spec)
    assert len(server.requests) == len(replies)
    assert raised.value.outcome_unknown == (replies[0] is None)
    for request in server.requests[1:]:
        name = request.removeprefix("DELETE /v1/sandboxes/")
    assert (f"the sandbox {name} may exist" in str(raised.value)) == is_named


def test_a_run_that_reaches_no_server_leaves_nothing(socket_path: Path) -> None:
    with Client(f"http+unix://{socket_path}") as client, pytest.raises(sd.SandboxError) as raised:
        client.run("busybox")
    assert raised.value.retryable and "may exist" not in str(raised.value)


def test_a_failed_delete_is_raised_unless_it_would_hide_another_exception(
    caplog: pytest.LogCaptureFixture,
) -> None:
    with scripted(lambda _: None) as server, Client(server.url) as client:
        with pytest.raises(sd.UnreachableError), client.sandbox(WEB):
            pass
        with pytest.raises(ZeroDivisionError), client.sandbox(WEB):
            raise ZeroDivisionError
    assert "web may be left behind" in caplog.text


def test_secrets_stay_out_of_reprs_errors_and_logs(caplog: pytest.LogCaptureFixture) -> None:
    caplog.set_level(logging.DEBUG)
    described = Reply(200, {"id": "1", "env": {"KEY": "hunter2"}, "command": ["hunter2"]})
    with (
        scripted(lambda request: described if request.startswith("GET") else None) as server,
        Client(server.url, "hunter2") as client,
    ):
        image = client.images.inspect("a")
        with pytest.raises(sd.UnreachableError) as raised:
            client.sandbox(WEB).exec(["echo", "hunter2"], env={"KEY": "hunter2"})
    assert image.env == {"KEY": "hunter2"}
    assert "hunter2" not in f"{client!r} {image!r} {raised.value!r} {caplog.text}"


def test_a_missing_socket_says_what_starts_a_server(socket_path: Path) -> None:
    url, hint = f"http+unix://{socket_path}", "does not exist. `sandboxctl serve`"
    with sd.Client(url) as client, pytest.raises(sd.UnreachableError, match=hint):
        client.list()

    async def ask() -> None:
        async with sd.AsyncClient(url) as client:
            await client.list()

    with pytest.raises(sd.UnreachableError, match=hint):
        asyncio.run(ask())
