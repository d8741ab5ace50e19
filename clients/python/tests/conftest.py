from __future__ import annotations

import tempfile
from collections.abc import Iterator
from pathlib import Path

import pytest

from sandbox_driver import Client, Sandbox
from support import image, variable


@pytest.fixture(scope="session")
def anyio_backend() -> str:
    return "asyncio"


@pytest.fixture(scope="session")
def client() -> Iterator[Client]:
    with Client(variable("SANDBOX_RUNTIME")) as client:
        yield client


@pytest.fixture(scope="session")
def box(client: Client) -> Iterator[Sandbox]:
    """A sandbox for the tests that leave it running."""
    with client.run(image()) as box:
        box.wait_ready()
        yield box


@pytest.fixture
def socket_path() -> Iterator[Path]:
    """A place for a socket. The path of pytest's own folder may be too long for one."""
    with tempfile.TemporaryDirectory() as folder:
        yield Path(folder) / "server.sock"
