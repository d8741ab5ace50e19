"""Ctrl-C in a program that uses the sync client."""

from __future__ import annotations

import signal
import subprocess
import sys
import threading

from support import Reply, scripted, status_json

PROGRAM = """
import signal, sys
from sandbox_driver import Client

def interrupt(*_):
    print("interrupted", flush=True)
    raise KeyboardInterrupt

signal.signal(signal.SIGINT, interrupt)
try:
    with Client(sys.argv[1]) as client, client.run("busybox"):
        sys.exit("the block was entered")
except KeyboardInterrupt:
    sys.exit(130)
"""


def test_an_interrupted_run_deletes_what_the_server_goes_on_to_make() -> None:
    has_request, may_reply = threading.Event(), threading.Event()

    def answer(request: str) -> Reply:
        has_request.set()
        may_reply.wait()
        return Reply(201, status_json()) if request.startswith("POST") else Reply(200, None)

    with scripted(answer) as server:
        command = [sys.executable, "-c", PROGRAM, server.url]
        with subprocess.Popen(command, stdout=subprocess.PIPE) as program:
            has_request.wait()
            program.send_signal(signal.SIGINT)
            assert program.stdout and program.stdout.readline() == b"interrupted\n"
            may_reply.set()
    assert program.returncode == 130
    assert server.requests == ["POST /v1/sandboxes?start=true", "DELETE /v1/sandboxes/web?if_id=1"]
