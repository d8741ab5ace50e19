"""The provider for Inspect AI: Inspect's own checks, and what it says of a death."""

from __future__ import annotations

import re
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from pathlib import Path

import pytest
from inspect_ai.util import OutputLimitExceededError, SandboxEnvironment
from inspect_ai.util._sandbox import self_check
from inspect_ai.util._sandbox.limits import override_max_exec_output_size

import sandbox_driver as sd
from sandbox_driver import Client
from sandbox_driver.inspect import SandboxDiedError
from sandbox_driver.inspect import SandboxDriverEnvironment as Provider
from support import Reply, failure, image, scripted, status_json, unique

pytestmark = pytest.mark.anyio

ADDUSER = """#!/bin/sh
[ "$1" != --help ] || exit 0
for name; do :; done
echo "$name:x:$((2000 + $(wc -l </etc/passwd))):100::/tmp:/bin/sh" >>/etc/passwd
"""


def spec_file(folder: Path, text: str) -> str:
    """A spec as an editor on Windows saves it."""
    path = folder / "sandbox.toml"
    path.write_bytes(f"\ufeff{text}\n".replace("\n", "\r\n").encode())
    return str(path)


@asynccontextmanager
async def sample(config: str) -> AsyncIterator[dict[str, SandboxEnvironment]]:
    environments = await Provider.sample_init("test", config, {})
    try:
        yield environments
    finally:
        await Provider.sample_cleanup("test", config, environments, False)


@pytest.fixture(scope="module")
async def checked(tmp_path_factory: pytest.TempPathFactory) -> AsyncIterator[SandboxEnvironment]:
    # The checks need a user whom modes bind, an `adduser`, and an `env` to list in /usr/bin.
    text = f"""image = "{image()}"
command = ["sleep", "3600"]
user = "app"
workdir = "/tmp"
files = [
  {{ target = "/usr/bin/env", content = "" }},
  {{ target = "/bin/adduser", source = "adduser", mode = 0o755 }},
]"""
    folder = tmp_path_factory.mktemp("spec")
    (folder / "adduser").write_text(ADDUSER)
    async with sample(spec_file(folder, text)) as environments:
        yield environments["main"]


def test_inspect_has_fifty_checks() -> None:
    assert len(self_check.__all__) == 50


@pytest.mark.parametrize("name", self_check.__all__)
async def test_inspects_own_check(checked: SandboxEnvironment, name: str) -> None:
    check: Callable[[SandboxEnvironment], Awaitable[None]] = getattr(self_check, name)
    await check(checked)


async def test_a_killed_command_or_long_output_is_no_death(checked: SandboxEnvironment) -> None:
    assert (await checked.exec(["sh", "-c", "kill -9 $$"])).returncode == 137
    assert (await checked.exec(["no-such-program"])).returncode == 127
    with override_max_exec_output_size(3), pytest.raises(OutputLimitExceededError) as raised:
        await checked.exec(["echo", "hello"])
    assert raised.value.truncated_output == "hel"
    assert checked.as_type(Provider).sandbox.name in (await checked.connection()).command


async def test_every_call_says_why_the_sandbox_has_died(tmp_path: Path) -> None:
    text = f"""image = "{image()}"
command = ["sh", "-c", "mkfifo /tmp/end; read line </tmp/end; exit 3"]
readiness = {{ exec = ["test", "-p", "/tmp/end"] }}"""
    async with sample(spec_file(tmp_path, text)) as environments:
        [main] = environments.values()
        for call in (
            lambda: main.exec(["sh", "-c", "echo >/tmp/end; sleep 600"]),
            lambda: main.exec(["true"]),
            lambda: main.read_file("/etc/passwd"),
            lambda: main.write_file("a", ""),
        ):
            with pytest.raises(SandboxDiedError, match="cause exited, code 3") as raised:
                await call()
            assert raised.value.exit and raised.value.exit.code == 3
        await main.as_type(Provider).sandbox.delete()
        with pytest.raises(SandboxDiedError, match="has been deleted"):
            await main.exec(["true"])


async def test_a_sandbox_that_dies_at_once_says_so_and_is_removed(
    client: Client, tmp_path: Path
) -> None:
    mark = unique()
    text = f"""image = "{image()}"
command = ["sh", "-c", "exit 4"]
labels = {{ mark = "{mark}" }}
readiness = {{ exec = ["false"] }}"""
    with pytest.raises(SandboxDiedError, match="cause exited, code 4"):
        await Provider.sample_init("test", spec_file(tmp_path, text), {})
    assert client.list(f"mark={mark}") == []


async def test_each_workload_is_an_environment(tmp_path: Path) -> None:
    text = f"""anchor = {{ image = "{image()}" }}
containers = [
  {{ name = "db", image = "{image()}", workdir = "/db" }},
  {{ name = "default", image = "{image()}", workdir = "/app" }},
]"""
    async with sample(spec_file(tmp_path, text)) as environments:
        assert list(environments) == ["default", "db"]
        await environments["db"].write_file("rows", "1")
        assert await environments["db"].read_file("/db/rows") == "1"
        with pytest.raises(FileNotFoundError):
            await environments["default"].read_file("/db/rows")


async def test_what_a_sample_leaves_is_cleaned_up_by_the_task_or_by_name(
    client: Client, capsys: pytest.CaptureFixture[str]
) -> None:
    async def leave() -> str:
        environments = await Provider.sample_init("test", image(), {})
        return environments["main"].as_type(Provider).sandbox.name

    name = await leave()
    await Provider.task_cleanup("test", image(), True)
    with pytest.raises(sd.NotFoundError):
        client.status(name)

    name = await leave()
    await Provider.task_cleanup("test", image(), False)
    assert f"inspect sandbox cleanup sandbox-driver {name}" in capsys.readouterr().out
    assert client.status(name).ready
    await Provider.cli_cleanup(name)
    with pytest.raises(sd.NotFoundError):
        client.status(name)


async def test_a_sample_that_fails_to_start_deletes_what_the_server_has_kept(
    monkeypatch: pytest.MonkeyPatch,
) -> None:
    replies = [failure("timeout"), Reply(200, {"name": "any", "id": "1"})]
    with scripted(lambda _: replies.pop(0)) as server:
        monkeypatch.setenv("SANDBOX_RUNTIME", server.url)
        with pytest.raises(sd.TimedOutError, match=r"with timeout$"):
            await Provider.sample_init("test", "busybox", {})
    assert re.fullmatch(r"DELETE /v1/sandboxes/inspect-\w+\?volumes=true", server.requests[-1])


async def test_a_cleanup_gets_past_sandboxes_that_are_gone_or_fail(
    monkeypatch: pytest.MonkeyPatch, capsys: pytest.CaptureFixture[str]
) -> None:
    names = ["gone", "reborn", "store", "runtime", "last"]

    def answer(request: str) -> Reply:
        method, path = request.partition("?")[0].split()
        if path == "/v1/sandboxes":
            return Reply(200, [status_json(name) for name in names])
        name = path.split("/")[3]
        if name == "gone":
            return failure("not_found")
        if method == "DELETE" and name != "last":
            return failure(name)
        status = status_json(name, id="2" if name == "reborn" else "1")
        return Reply(200, {} if path.endswith("/spec") else status)

    with scripted(answer) as server:
        monkeypatch.setenv("SANDBOX_RUNTIME", server.url)
        with pytest.raises(sd.StoreError):
            await Provider.cli_cleanup(None)
    assert capsys.readouterr().out.splitlines() == [
        "Cannot delete the sandbox store: it fails with store",
        "Cannot delete the sandbox runtime: it fails with runtime",
        "Deleted the sandbox last",
    ]


async def test_a_bad_config_fails_the_task_before_any_sample(tmp_path: Path) -> None:
    with pytest.raises(sd.InvalidInputError, match="give an image or a TOML spec"):
        await Provider.task_init("test", None)
    with pytest.raises(sd.InvalidInputError, match=r"cannot read .*absent\.toml"):
        await Provider.task_init("test", str(tmp_path / "absent.toml"))
