"""Inspect's `SandboxEnvironment` on a sandbox of the server's."""

from __future__ import annotations

import errno
import logging
import posixpath
import shlex
from collections.abc import AsyncGenerator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Literal, overload

from inspect_ai.util import (
    ExecResult,
    OutputLimitExceededError,
    SandboxConnection,
    SandboxEnvironment,
    SandboxEnvironmentConfigType,
    SandboxEnvironmentLimits,
    SandboxTimeoutError,
    SandboxUnavailableError,
    SandboxUserUnsupportedError,
    sandboxenv,
)

from .._async.client import AsyncClient
from .._async.primitives import uninterrupted
from .._async.sandbox import AsyncSandbox
from ..errors import (
    ConflictError,
    InvalidInputError,
    NotFoundError,
    SandboxError,
    StartFailedError,
    WrongPhaseError,
)
from ..output import MAX_OUTPUT
from .config import LABEL, names_volumes, read_config, sample_spec
from .death import SandboxDiedError, end_of, explain, find_death

__all__ = ["SandboxDiedError", "SandboxDriverEnvironment"]

_log = logging.getLogger("sandbox_driver.inspect")

_ERRNO = {
    "not_found": errno.ENOENT,
    "permission_denied": errno.EACCES,
    "read_only": errno.EACCES,
    "is_a_directory": errno.EISDIR,
    "not_a_directory": errno.ENOTDIR,
    "no_space": errno.ENOSPC,
}
_READY_SECONDS = 300


@dataclass(eq=False)
class _Sample:
    """One sample's sandbox, which all its environments share."""

    config: object
    client: AsyncClient
    box: AsyncSandbox
    keeps_volumes: bool
    death_told: bool = False

    async def remove(self) -> None:
        """Deletes the sandbox. After a failure it stays in `_samples`, for the task's cleanup."""
        if self not in _samples:
            return
        await self.box.delete(volumes=not self.keeps_volumes)
        _samples.discard(self)
        await self.client.aclose()


_samples: set[_Sample] = set()


async def _delete(box: AsyncSandbox) -> bool:
    """Deletes a sample's sandbox, and says whether it was still there."""
    try:
        spec = await box.spec()
    except NotFoundError:
        return False
    except ConflictError as error:
        if error.retryable:
            raise
        # The name is another sandbox's by now.
        return False
    return await box.delete(volumes=not names_volumes(spec)) is not None


@sandboxenv(name="sandbox-driver")
class SandboxDriverEnvironment(SandboxEnvironment):
    """One workload container of a sample's sandbox."""

    def __init__(self, sample: _Sample, container: str) -> None:
        super().__init__()
        self._sample = sample
        self._workdir = "/"
        self.sandbox = sample.box
        """The client's handle, for its status, history and usage."""
        self.container = container

    @classmethod
    def config_files(cls) -> list[str]:
        return ["sandbox.toml"]

    @classmethod
    def default_concurrency(cls) -> int | None:
        return 16

    @classmethod
    async def task_init(cls, task_name: str, config: SandboxEnvironmentConfigType | None) -> None:
        read_config(config)
        async with AsyncClient() as client:
            await client.info()

    @classmethod
    async def sample_init(
        cls, task_name: str, config: SandboxEnvironmentConfigType | None, metadata: dict[str, str]
    ) -> dict[str, SandboxEnvironment]:
        spec, client = sample_spec(task_name, config), AsyncClient()
        keeps_volumes = names_volumes(spec)
        try:
            box = await client._run(spec, has_random_name=True, volumes=not keeps_volumes)
        except BaseException:
            await uninterrupted(client.aclose)
            raise
        sample = _Sample(config, client, box, keeps_volumes)
        _samples.add(sample)
        try:
            return await cls._environments(sample)
        except BaseException:
            await uninterrupted(sample.remove)
            raise

    @classmethod
    async def _environments(cls, sample: _Sample) -> dict[str, SandboxEnvironment]:
        box = sample.box
        try:
            status = await box.wait_ready(_READY_SECONDS)
        except WrongPhaseError as error:
            end = (await box.status()).exit
            raise SandboxDiedError(explain(box.name, end) if end else str(error), end) from error
        names = [each.name for each in status.containers if each.role == "workload"]
        environments: dict[str, SandboxEnvironment] = {}
        for name in sorted(names, key=lambda name: name != "default"):
            environments[name] = environment = cls(sample, name)
            found = await environment.exec(["sh", "-c", "pwd"])
            # A service beside the main container need not have a shell.
            environment._workdir = found.stdout.removesuffix("\n") if found.success else "/"
        return environments

    @classmethod
    async def sample_cleanup(
        cls,
        task_name: str,
        config: SandboxEnvironmentConfigType | None,
        environments: dict[str, SandboxEnvironment],
        interrupted: bool,
    ) -> None:
        for environment in environments.values():
            await uninterrupted(environment.as_type(cls)._clean_up)

    async def _clean_up(self) -> None:
        sample = self._sample
        if sample not in _samples:
            return
        try:
            status = await self.sandbox.status()
        except SandboxError as error:
            _log.warning("the sandbox %s has no status: %s", self.sandbox.name, error)
        else:
            if (end := end_of(status, self.container)) and not sample.death_told:
                _log.warning("%s", explain(status.name, end))
        await sample.remove()

    @classmethod
    async def task_cleanup(
        cls, task_name: str, config: SandboxEnvironmentConfigType | None, cleanup: bool
    ) -> None:
        for sample in [sample for sample in _samples if sample.config == config]:
            hint = f"inspect sandbox cleanup sandbox-driver {sample.box.name}"
            try:
                if cleanup:
                    await uninterrupted(sample.remove)
                else:
                    print(f"The sandbox {sample.box.name} is kept. Delete it with: {hint}")
            except SandboxError as error:
                _log.warning("a sandbox is left behind (%s). Delete it with: %s", error, hint)
            _samples.discard(sample)
            await sample.client.aclose()

    @classmethod
    async def cli_cleanup(cls, id: str | None) -> None:
        async with AsyncClient() as client:
            found = [each for each in await client.list(LABEL) if id in (None, each.name)]
            if id is not None and not found:
                raise InvalidInputError(f"Inspect has no sandbox named {id!r}")
            failure = None
            for status in found:
                try:
                    if await _delete(client.sandbox(status)):
                        print(f"Deleted the sandbox {status.name}")
                except SandboxError as error:
                    print(f"Cannot delete the sandbox {status.name}: {error}")
                    failure = failure or error
            if failure:
                raise failure

    async def connection(self, *, user: str | None = None) -> SandboxConnection:
        status = await self.sandbox.status()
        if status.phase not in ("running", "degraded"):
            raise ConnectionError(f"the sandbox {status.name} is {status.phase}")
        command = ["sandboxctl", "--runtime", self._sample.client.url, "exec", "-it"]
        command += ["--container", self.container, *(["--user", user] if user else [])]
        return SandboxConnection(
            type="sandbox-driver", command=shlex.join([*command, status.name, "sh"])
        )

    async def exec(
        self,
        cmd: list[str],
        input: str | bytes | None = None,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        user: str | None = None,
        timeout: int | None = None,
        timeout_retry: bool = True,
        concurrency: bool = True,
    ) -> ExecResult[str]:
        limit = SandboxEnvironmentLimits.MAX_EXEC_OUTPUT_SIZE
        async with self._translating():
            try:
                ran = await self.sandbox.exec(
                    cmd,
                    input=input,
                    max_output=max(limit, MAX_OUTPUT),
                    workdir=None if cwd is None else self._absolute(cwd),
                    env=env,
                    user=user,
                    timeout=timeout,
                    container=self.container,
                )
            except StartFailedError as error:
                if (error.subject, error.reason) == ("program", "permission_denied"):
                    raise PermissionError(errno.EACCES, error.message, cmd[0]) from error
                if error.subject not in ("program", "workdir"):
                    raise
                is_missing = (error.subject, error.reason) == ("program", "not_found")
                return ExecResult(False, 127 if is_missing else 126, "", error.message)
        if ran.timed_out:
            message = f"the command timed out after {timeout} s"
            raise SandboxTimeoutError(message, (ran.stdout + ran.stderr)[:limit], reason="command")
        if ran.code is None or ran.signal == 9:
            await self._raise_if_dead()
        if ran.code is None:
            raise SandboxUnavailableError("the runtime does not know how the command ended")
        if ran.truncated or max(len(ran.stdout_bytes), len(ran.stderr_bytes)) > limit:
            limit_text = SandboxEnvironmentLimits.MAX_EXEC_OUTPUT_SIZE_STR
            raise OutputLimitExceededError(limit_text, (ran.stdout + ran.stderr)[:limit])
        return ExecResult(ran.ok, ran.code, ran.stdout, ran.stderr)

    async def write_file(
        self, file: str, contents: str | bytes, *, user: str | None = None
    ) -> None:
        path = self._absolute(file)
        async with self._translating(file):
            await self.sandbox.write_file(path, contents, user=user, container=self.container)

    @overload
    async def read_file(
        self, file: str, text: Literal[True] = True, *, user: str | None = None
    ) -> str: ...

    @overload
    async def read_file(
        self, file: str, text: Literal[False], *, user: str | None = None
    ) -> bytes: ...

    async def read_file(
        self, file: str, text: bool = True, *, user: str | None = None
    ) -> str | bytes:
        limit = SandboxEnvironmentLimits.MAX_READ_FILE_SIZE
        async with self._translating(file):
            try:
                content = await self.sandbox.read_file(
                    self._absolute(file), max_size=limit, user=user, container=self.container
                )
            except InvalidInputError as error:
                if error.reason != "too_large":
                    raise
                limit_text = SandboxEnvironmentLimits.MAX_READ_FILE_SIZE_STR
                raise OutputLimitExceededError(limit_text, None) from error
        return content.decode() if text else content

    def _absolute(self, path: str) -> str:
        return posixpath.join(self._workdir, path)

    async def _raise_if_dead(self) -> None:
        if death := await find_death(self.sandbox, self.container):
            if not self._sample.death_told:
                # Inspect keeps a warning in the transcript, even if a tool hides the error.
                _log.warning("%s", death)
                self._sample.death_told = True
            raise death

    @asynccontextmanager
    async def _translating(self, file: str | None = None) -> AsyncGenerator[None]:
        """Raises what Inspect expects in place of the client's errors."""
        try:
            yield
        except SandboxError as error:
            if error.subject == "user":
                raise SandboxUserUnsupportedError(error.message) from error
            if error.subject == "path":
                number = _ERRNO.get(error.reason or "", errno.EINVAL)
                raise OSError(number, error.message, file) from error
            if error.kind == "invalid_input":
                raise ValueError(error.message) from error
            if error.kind not in ("unreachable", "permission_denied", "unsupported"):
                await self._raise_if_dead()
            if error.kind == "timeout":
                raise SandboxTimeoutError(error.message, reason="no_response") from error
            raise SandboxUnavailableError(error.message) from error
