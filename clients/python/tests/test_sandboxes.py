"""A sandbox's life, through the sync client."""

from __future__ import annotations

from datetime import datetime, timedelta, timezone
from pathlib import Path

import pytest

import sandbox_driver as sd
from sandbox_driver import Client, Sandbox
from support import image, unique


def test_each_call_of_a_life_shows_in_the_status(client: Client) -> None:
    with client.create(image(), ttl=timedelta(hours=1), labels={"old": "1"}) as box:
        assert box.status().phase == "created"
        assert box.start().run == 1
        first = box.wait_ready()
        assert first.started_at and first.started_at.tzinfo
        assert (box.pause().phase, box.resume().phase) == ("paused", "running")
        assert box.label({"new": "2"}, remove=["old"]).labels == {"new": "2"}
        renewed = box.renew(7200).expires_at
        assert first.expires_at and renewed and renewed > first.expires_at
        assert box.stats().pids >= 1

        assert box.restart(grace=0, reason="again").run == 2
        box.wait_ready()
        box.stop(grace="1s", reason="idle")
        with pytest.raises(sd.WrongPhaseError, match=r"is stopped \(requested\)"):
            box.wait_ready()
        with pytest.raises(sd.ConflictError):
            box.recover(if_revision=0)
        assert box.recover().run == 3
        box.wait_ready()
        box.kill("KILL", reason="enough")
        assert box.wait_exit().signal == 9
        ends = [(end.cause, end.operation, end.reason) for end in box.history()]
        assert ends == [
            ("requested", "restart", "again"),
            ("requested", "stop", "idle"),
            ("requested", "kill", "enough"),
        ]
    with pytest.raises(sd.NotFoundError):
        client.status(box.name)
    assert client.delete(box.name) is None


def test_an_exception_deletes_the_sandbox_and_gets_through(client: Client) -> None:
    with pytest.raises(ZeroDivisionError), client.create(image()) as box:
        raise ZeroDivisionError
    with pytest.raises(sd.NotFoundError):
        client.get(box.name)


def test_a_handle_never_reaches_a_later_sandbox_of_its_name(client: Client) -> None:
    with client.create(image()) as old:
        deleted = client.delete(old.name)
        assert deleted and deleted.id == old.id
        new = client.run(image(), name=old.name)

        def spawn() -> None:
            with old.spawn(["true"]):
                pass

        for call in (
            old.status,
            old.history,
            old.spec,
            old.stop,
            old.stats,
            spawn,
            lambda: list(old.logs()),
            lambda: old.exec(["true"]),
            lambda: old.write_file("/tmp/stale", ""),
        ):
            with pytest.raises(sd.ConflictError) as raised:
                call()
            assert not raised.value.retryable
        with pytest.raises(sd.NotFoundError):
            old.wait_ready()
        assert list(old.watch()) == []
    with new:
        assert new.wait_ready().id == new.id != old.id


def test_a_run_that_cannot_be_is_refused_by_kind(client: Client, box: Sandbox) -> None:
    name = unique()
    with pytest.raises(sd.AlreadyExistsError):
        client.run(image(), name=box.name)
    with pytest.raises(sd.StartFailedError):
        client.run(image(), ["/no/such/program"], name=name)
    with pytest.raises(sd.ImageNotFoundError):
        client.run("localhost/absent:1", name=name, pull="never")
    with pytest.raises(sd.InvalidInputError, match="memroy"):
        client.run(image(), name=name, memroy="1Gi")  # type: ignore[call-arg]
    with pytest.raises(sd.NotFoundError):
        client.status(name)


def test_a_wait_gives_up_and_says_what_it_saw(box: Sandbox) -> None:
    with pytest.raises(sd.TimedOutError, match=f"gave up waiting for {box.name}"):
        box.wait_exit(timeout=0.2)
    assert box.wait_for(lambda status: status.run) == 1


def test_a_log_has_the_exact_bytes_of_both_streams(client: Client) -> None:
    script = r"printf 'one\342\200\250\n'; printf '\377\n' >&2; exit 7"
    with client.run(image(), ["sh", "-c", script]) as box:
        end = box.wait_exit()
        assert (end.cause, end.code, end.signal) == ("exited", 7, None)
        pieces = list(box.logs(follow=True, timestamps=True))
        assert b"".join(p.data for p in pieces if p.stream == "stdout") == "one\u2028\n".encode()
        assert b"".join(p.data for p in pieces if p.stream == "stderr") == b"\xff\n"
        assert all(piece.time for piece in pieces)
        assert list(box.logs(since=datetime.now(timezone.utc) + timedelta(days=1))) == []


def test_a_spec_file_brings_its_files_and_comes_back_for_replace(
    client: Client, tmp_path: Path
) -> None:
    (tmp_path / "app.env").write_text("A=file\nB=file\n")
    (tmp_path / "key").write_bytes(b"\xff\x00key")
    (tmp_path / "spec.toml").write_text(
        f'image = "{image()}"\nenv_files = ["app.env"]\nenv = {{ B = "spec" }}\n'
        'files = [{ target = "/run/key", source = "key", mode = 0o400 }]\n'
    )
    with client.run(**sd.load_spec(tmp_path / "spec.toml")) as box:
        box.wait_ready()
        assert box.exec(["sh", "-c", "echo $A $B"]).stdout == "file spec\n"
        assert (box.read_file("/run/key"), box.stat("/run/key").mode) == (b"\xff\x00key", 0o400)
        spec = box.spec()
        spec["hostname"] = "replaced"
        assert box.replace(spec, grace=0).id == box.id
        assert box.exec(["hostname"]).stdout == "replaced\n"
        assert box.read_file("/run/key") == b"\xff\x00key"


def test_a_selector_lists_and_deletes_only_its_own(client: Client, box: Sandbox) -> None:
    team, volume = unique(), unique()
    assert client.volume(volume) is None
    with client.create(image(), labels={"team": team}, volumes=[f"{volume}:/data"]) as mine:
        assert [status.id for status in client.list(f"team in ({team}, other)")] == [mine.id]
        found = client.volume(volume)
        assert found and found.name == volume
        assert [gone.id for gone in client.delete_selected(f"team={team}", volumes=True)] == [
            mine.id
        ]
    assert client.volume(volume) is None
    assert box.id in [status.id for status in client.list()]
    with pytest.raises(sd.InvalidInputError, match="selector is empty"):
        client.delete_selected(" ")


def test_upkeep_leaves_a_sound_sandbox_alone(client: Client, box: Sandbox) -> None:
    assert "exec" in client.info().capabilities
    assert box.name not in [left.sandbox for left in client.gc(dry_run=True)]
    assert box.name not in [status.name for status in client.adopt()]
