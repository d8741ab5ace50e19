#!/usr/bin/env python3
"""A fault program for a server whose sandboxes run on the Docker daemon in DOCKER_HOST.

    sudo -E sandboxctl conformance --runtime https://HOST:PORT --fault-program docker_faults.py

It runs as root on that daemon's host, and touches only containers of the suite's own image.
"""

import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

Json = dict[str, Any]
IMAGE = "localhost/sandbox-driver-test:1"
# The containers that were there before the suite began.
strangers: set[str] = set()


def docker(*words: str) -> str:
    return subprocess.run(["docker", *words], check=True, capture_output=True, text=True).stdout


def pid(container: str) -> int:
    return int(docker("inspect", "-f", "{{.State.Pid}}", container))


def describe(container: str) -> Json:
    found = json.loads(docker("inspect", container))[0]
    return {
        "id": container,
        "labels": found["Config"]["Labels"],
        "alive": found["State"]["Running"],
    }


def listed() -> set[str]:
    return set(docker("ps", "-aq", "--no-trunc", "-f", f"ancestor={IMAGE}").split())


def tell(container: str, line: str) -> None:
    """Writes to the puppet's FIFO, which it makes a moment after its start."""
    fifo = Path(f"/proc/{pid(container)}/root/dev/puppet")
    deadline = time.monotonic() + 30
    while not fifo.is_fifo() and time.monotonic() < deadline:
        time.sleep(0.01)
    with open(os.open(fifo, os.O_WRONLY), "w") as puppet:
        print(line, file=puppet)


def answer(request: Json) -> Json:
    match request:
        case {"call": "hello", "archive": archive}:
            docker("load", "-i", archive)
            strangers.update(listed())
            return {"name": "docker", "kills_orphans": True, "signals_through_monitor": True}
        case {"call": "containers"}:
            return {"containers": [describe(container) for container in listed() - strangers]}
        case {"call": "reset"}:
            for container in listed() - strangers:
                docker("rm", "-f", container)
        case {"call": "tell", "container": container, "line": line}:
            tell(container, line)
        case {"call": "start" | "restart" | "pause" | "unpause" as verb, "container": container}:
            docker(verb, container)
        case {"call": "stop", "container": container, "grace": grace}:
            docker("stop", "-t", str(grace), container)
        case {"call": "kill", "container": container, "signal": name}:
            docker("kill", "-s", name, container)
        case {"call": "remove", "container": container}:
            docker("rm", "-f", container)
        case {"call": "kill_task" | "delete_task", "container": container}:
            if task := pid(container):
                os.kill(task, signal.SIGKILL)
            docker("wait", container)
        case _:
            return {"not_applicable": f"this program has no {request['call']}"}
    return {}


def serve(answer: Callable[[Json], Json]) -> None:
    for text in sys.stdin:
        try:
            reply = answer(json.loads(text))
        except (OSError, subprocess.CalledProcessError) as error:
            reply = {"error": f"{error} {getattr(error, 'stderr', '')}"}
        print(json.dumps(reply), flush=True)


if __name__ == "__main__":
    serve(answer)
