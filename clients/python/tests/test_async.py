"""What the async client does in its own way: event loops, and cancellation."""

from __future__ import annotations

import asyncio
import threading
from collections.abc import AsyncIterator
from contextlib import aclosing

import anyio
import anyio.to_thread
import pytest

import sandbox_driver as sd
from sandbox_driver import AsyncClient, Sandbox
from support import Reply, image, scripted, status_json, tar, unique

pytestmark = pytest.mark.anyio
on_both_loops = pytest.mark.parametrize("anyio_backend", ["asyncio", "trio"])


@on_both_loops
async def test_calls_streams_and_sessions_work(box: Sandbox) -> None:
    name = unique()

    async def archive() -> AsyncIterator[bytes]:
        yield tar({name: b"hello"})

    async with AsyncClient() as client:
        own = await client.get(box.name)
        assert (await own.wait_ready()).id == box.id
        await own.copy_in("/tmp", archive())
        assert (await own.exec(["cat", f"/tmp/{name}"])).stdout == "hello"
        assert b"hello" in b"".join([piece async for piece in own.copy_out(f"/tmp/{name}")])
        async with own.spawn(["cat"], stdin=True) as process:
            await process.write("one")
            await process.end_input()
            assert "".join([piece.text async for piece in process]) == "one"
            assert (await process.wait()).code == 0
        with pytest.raises(ZeroDivisionError):
            async with own.spawn(["cat"], stdin=True):
                raise ZeroDivisionError
        with pytest.raises(sd.TimedOutError):
            await own.wait_exit(timeout=0.05)
        async with aclosing(own.watch()) as statuses:
            assert (await anext(statuses)).ready


@on_both_loops
async def test_a_cancelled_scope_still_deletes_its_sandbox() -> None:
    async with AsyncClient() as client:
        with anyio.CancelScope() as scope:
            async with client.run(image()) as box:
                await box.wait_ready()
                async with box.spawn(["sleep", "600"]) as process:
                    scope.cancel()
                    await process.wait()
        assert scope.cancelled_caught
        with pytest.raises(sd.NotFoundError):
            await box.status()


class SlowServer:
    """Holds back the replies to one method until it is told."""

    def __init__(self, method: str) -> None:
        self.method = method
        self.has_request, self.may_reply = threading.Event(), threading.Event()
        self.replied: list[str] = []

    def __call__(self, request: str) -> Reply:
        if request.startswith(self.method):
            self.has_request.set()
            self.may_reply.wait()
        self.replied.append(request)
        return Reply(201, status_json()) if request.startswith("POST") else Reply(200, None)


CREATED_AND_DELETED = ["POST /v1/sandboxes?start=true", "DELETE /v1/sandboxes/web?if_id=1"]


@pytest.mark.parametrize("method", ["POST", "DELETE"])
async def test_a_task_that_is_cancelled_again_and_again_leaves_nothing(method: str) -> None:
    slow = SlowServer(method)

    async def use(client: AsyncClient) -> None:
        async with client.run("busybox"):
            pass

    with scripted(slow) as server:
        async with AsyncClient(server.url) as client:
            task = asyncio.create_task(use(client))
            await anyio.to_thread.run_sync(slow.has_request.wait)
            for _ in range(3):
                task.cancel()
                await asyncio.sleep(0)
            assert not task.done()
            slow.may_reply.set()
            with pytest.raises(asyncio.CancelledError):
                await task
            assert slow.replied == CREATED_AND_DELETED


@on_both_loops
async def test_a_scope_that_is_cancelled_during_a_create_leaves_nothing() -> None:
    slow = SlowServer("POST")

    async def make() -> None:
        await client.run("busybox")

    with scripted(slow) as server:
        async with AsyncClient(server.url) as client, anyio.create_task_group() as tasks:
            tasks.start_soon(make)
            await anyio.to_thread.run_sync(slow.has_request.wait)
            tasks.cancel_scope.cancel()
            slow.may_reply.set()
    assert slow.replied == CREATED_AND_DELETED


async def test_a_run_can_be_a_task_of_its_own() -> None:
    with scripted(lambda _: Reply(201, status_json())) as server:
        async with AsyncClient(server.url) as client:
            boxes = await asyncio.gather(client.run("a"), asyncio.create_task(client.create("b")))
    assert [box.name for box in boxes] == ["web", "web"]
