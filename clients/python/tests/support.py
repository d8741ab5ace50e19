"""Servers for the tests: a real one in front of the testbed's, and a scripted one."""

from __future__ import annotations

import io
import json
import os
import secrets
import subprocess
import tarfile
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[3]


def variable(name: str) -> str:
    """One of the variables that `scripts/with-server` sets."""
    if name not in os.environ:
        raise RuntimeError(f"{name} is not set: run the tests under scripts/with-server")
    return os.environ[name]


def image() -> str:
    return variable("SANDBOX_TEST_IMAGE")


def unique() -> str:
    return f"py-{secrets.token_hex(5)}"


def tar(files: dict[str, bytes]) -> bytes:
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w") as archive:
        for path, content in files.items():
            entry = tarfile.TarInfo(path)
            entry.size = len(content)
            archive.addfile(entry, io.BytesIO(content))
    return packed.getvalue()


@dataclass
class Server:
    url: str
    process: subprocess.Popen[bytes]

    def kill(self) -> None:
        self.process.kill()
        self.process.wait()


@contextmanager
def serve(listen: str, *options: str | Path) -> Iterator[Server]:
    """A real server of the test's own, in front of the testbed's."""
    command = [variable("SANDBOXCTL"), "--json", "serve", "--listen", listen, *map(str, options)]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        try:
            assert process.stdout
            line = process.stdout.readline()
            assert line, "the server has ended before it listened"
            yield Server(json.loads(line)["url"], process)
        finally:
            process.kill()


@dataclass
class Reply:
    status: int = 200
    body: Any = None
    """Bytes, or what is sent as JSON."""
    headers: Mapping[str, str] = field(default_factory=dict)


def failure(kind: str) -> Reply:
    return Reply(500, {"error": {"kind": kind, "message": f"it fails with {kind}"}})


def events(*bodies: object) -> Reply:
    """An event stream that ends after these."""
    text = "".join(f": hello\r\n\r\ndata: {json.dumps(b, ensure_ascii=False)}\n\n" for b in bodies)
    return Reply(200, text.encode(), {"content-type": "text/event-stream"})


@dataclass
class Scripted:
    url: str
    requests: list[str]
    """Each as `METHOD target`."""


@contextmanager
def scripted(answer: Callable[[str], Reply | None]) -> Iterator[Scripted]:
    """Gives each request the reply that `answer` has for it, and hangs up on `None`."""
    requests: list[str] = []

    class Handler(BaseHTTPRequestHandler):
        def respond(self) -> None:
            self.rfile.read(int(self.headers.get("content-length", 0)))
            request = f"{self.command} {self.path}"
            requests.append(request)
            if (reply := answer(request)) is None:
                return
            body = reply.body if isinstance(reply.body, bytes) else json.dumps(reply.body).encode()
            self.send_response(reply.status)
            for key, value in {"content-length": str(len(body)), **reply.headers}.items():
                self.send_header(key, value)
            self.end_headers()
            self.wfile.write(body)

        do_GET = do_POST = do_PUT = do_DELETE = respond

        def log_message(self, format: str, *args: Any) -> None:
            """Keeps quiet."""

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.005,), daemon=True).start()
        try:
            yield Scripted(f"http://127.0.0.1:{server.server_port}", requests)
        finally:
            server.shutdown()


def status_json(name: str = "web", **fields: Any) -> dict[str, Any]:
    """The least that a server says of a sandbox that runs."""
    words = {"desired": "running", "phase": "running", "remedy": "none"}
    return {"name": name, "id": "1", "revision": 1, "run": 1, "ready": True, **words, **fields}


def exit_json(cause: str, code: int | None = None, run: int = 1) -> dict[str, Any]:
    at = "2026-01-02T03:04:05.123456789Z"
    return {
        "run": run,
        "container": "main",
        "cause": cause,
        "code": code,
        "forced": False,
        "at": at,
    }
