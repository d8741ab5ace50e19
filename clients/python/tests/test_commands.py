"""Commands and connections."""

from __future__ import annotations

import hashlib
import random
from concurrent.futures import ThreadPoolExecutor

import pytest

import sandbox_driver as sd
from sandbox_driver import Process, Sandbox


def read_until(process: Process, wanted: bytes) -> bytes:
    seen = b""
    while wanted not in seen:
        piece = process.read()
        assert piece, f"the output has ended after {seen!r}"
        seen += piece.data
    return seen


def test_a_command_gets_its_options_and_gives_its_exact_output(box: Sandbox) -> None:
    script = 'cat; echo "$A $PWD $(id -u)" >&2; exit 3'
    ran = box.exec(
        ["sh", "-c", script], input=b"\xff\x00", env={"A": "é"}, workdir="/tmp", user="1000"
    )
    assert (ran.code, ran.signal, ran.ok) == (3, None, False)
    assert (ran.stdout_bytes, ran.stdout, ran.stderr) == (b"\xff\x00", "\ufffd\0", "é /tmp 1000\n")


@pytest.mark.parametrize("max_output", [16 << 20, 100], ids=["one call", "session"])
def test_an_exit_a_signal_and_a_timeout_all_differ(box: Sandbox, max_output: int) -> None:
    def end(script: str, timeout: float | None = None) -> tuple[int | None, int | None, bool]:
        ran = box.exec(["sh", "-c", script], timeout=timeout, max_output=max_output)
        return ran.code, ran.signal, ran.timed_out

    assert end("exit 137") == (137, None, False)
    assert end("kill -9 $$") == (137, 9, False)
    assert end("sleep 600", 0.1)[2]
    with pytest.raises(sd.StartFailedError) as raised:
        box.exec(["/no/such/program"], max_output=max_output)
    assert (raised.value.subject, raised.value.reason) == ("program", "not_found")
    assert not raised.value.outcome_unknown


def test_input_past_the_limit_on_json_comes_back_whole(box: Sandbox) -> None:
    data = random.Random(1).randbytes(34 << 20)
    ran = box.exec(["cat"], input=data, max_output=len(data))
    assert ran.ok and not ran.truncated
    assert hashlib.sha256(ran.stdout_bytes).digest() == hashlib.sha256(data).digest()


def test_output_is_cut_at_its_limit_and_unread_input_is_no_error(box: Sandbox) -> None:
    ran = box.exec(["head", "-c", "10"], input="x" * (4 << 20), max_output=4)
    assert (ran.code, ran.stdout, ran.truncated) == (0, "xxxx", True)


def test_bad_commands_are_refused_before_they_are_sent(box: Sandbox) -> None:
    with pytest.raises(sd.InvalidInputError, match="list of words"):
        box.exec("echo hello")
    with pytest.raises(sd.InvalidInputError, match="-1"):
        box.exec(["true"], timeout=-1)
    with pytest.raises(sd.InvalidInputError, match="surrogate"):
        box.exec(["echo", "\udc80"])


def test_a_terminal_is_resized_and_signalled(box: Sandbox) -> None:
    script = "stty size; read line; stty size; while :; do read line; done"
    with box.spawn(["sh", "-c", script], stdin=True, tty=(100, 30)) as process:
        read_until(process, b"30 100")
        process.resize(120, 40)
        assert process.write("\n")
        read_until(process, b"40 120")
        process.signal("HUP")
        assert process.wait().signal == 1


def test_a_kill_overtakes_unread_input_and_output(box: Sandbox) -> None:
    with ThreadPoolExecutor() as threads, box.spawn(["yes"], stdin=True) as process:
        # `yes` reads nothing. This much fills its pipe, and cannot all be sent.
        process.write(bytes(512 << 10))
        writing = threads.submit(process.write, bytes(32 << 20))
        assert process.read()
        process.kill()
        assert process.wait().signal == 9
        assert writing.result() is False
        # What it wrote meanwhile was held back by the windows, and not heaped up.
        assert sum(len(piece.data) for piece in process) < 8 << 20


def test_leaving_a_session_lets_an_exception_through_and_closes_it(box: Sandbox) -> None:
    with pytest.raises(KeyboardInterrupt), box.spawn(["cat"], stdin=True) as process:
        raise KeyboardInterrupt
    with pytest.raises(sd.InvalidInputError, match="session is closed"):
        process.read()
    with box.spawn(["true"]) as process, pytest.raises(sd.InvalidInputError, match="stdin=True"):
        process.write("x")


def test_a_detached_command_is_found_again(box: Sandbox) -> None:
    started = box.spawn_detached(["sh", "-c", "echo before; exec sleep 600"])
    assert started.id in [each.id for each in box.list_commands()]
    with box.attach(started.id) as process:
        assert process.command and process.command.pid == started.pid
        read_until(process, b"before")
        process.signal(15)
        assert process.wait().signal == 15
    box.remove_command(started.id)
    with pytest.raises(sd.CommandNotFoundError), box.attach(started.id):
        pass


def test_a_port_is_dialled_and_each_direction_ends_apart(box: Sandbox) -> None:
    with pytest.raises(sd.PortRefusedError), box.dial(7001):
        pass
    # It goes to the background once it listens.
    assert box.exec(["httpd", "-p", "7001", "-h", "/www"]).ok
    with box.dial(7001) as connection:
        assert connection.write(b"GET /index.html HTTP/1.0\r\n\r\n")
        connection.end_input()
        assert b"".join(connection).endswith(b"\r\n\r\nhello\n")


def test_threads_share_a_client(box: Sandbox) -> None:
    with ThreadPoolExecutor(8) as threads:
        said = threads.map(lambda n: box.exec(["echo", str(n)]).stdout, range(64))
        assert list(said) == [f"{n}\n" for n in range(64)]
