#!/usr/bin/env python3
"""docker_faults.py, and a server for each driver of the suite, which it can then kill.

`sandboxctl serve` stands in for your own server here.
"""

import json
import subprocess
import tempfile
from pathlib import Path

import docker_faults
from docker_faults import Json

servers: dict[int, subprocess.Popen[bytes]] = {}
folder = tempfile.TemporaryDirectory()


def answer(request: Json) -> Json:
    global folder
    match request:
        case {"call": "hello"}:
            return docker_faults.answer(request) | {"servers": True}
        case {"call": "open", "server": number, **special}:
            if special:
                return {"not_applicable": f"its servers have no other {', '.join(special)}"}
            state = Path(folder.name)
            command = ["sandboxctl", "--json", "--runtime=docker", f"--state={state / 'state'}"]
            command += ["serve", "--no-supervisor", f"--listen=unix://{state / str(number)}"]
            server = servers[number] = subprocess.Popen(command, stdout=subprocess.PIPE)
            assert server.stdout is not None
            return {"url": json.loads(server.stdout.readline())["url"]}
        case {"call": "close", "server": number}:
            with servers.pop(number) as server:
                server.kill()
            return {}
        case {"call": "reset"}:
            folder.cleanup()
            folder = tempfile.TemporaryDirectory()
    return docker_faults.answer(request)


if __name__ == "__main__":
    docker_faults.serve(answer)
    folder.cleanup()
