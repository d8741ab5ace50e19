"""The handle of a sandbox, and the calls that change it."""

from __future__ import annotations

import logging
from collections.abc import Iterable, Mapping
from types import TracebackType
from typing import Any

from typing_extensions import Self

from .._decode import optional
from .._spec import resolve
from .._wire import Duration, given, span
from ..errors import ConflictError, SandboxError
from ..models import Deleted, ImageInfo, Status
from ..specs import Spec
from .commands import AsyncCommands
from .files import AsyncFiles
from .primitives import blocking, uninterrupted

_log = logging.getLogger("sandbox_driver")


class AsyncSandbox(AsyncCommands, AsyncFiles):
    """One sandbox, by its id: a later one of the same name gives `ConflictError`.

    As a context manager it deletes the sandbox on leaving, however the block ends.
    """

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        await uninterrupted(self.delete if error is None else self._discard)

    async def _discard(self) -> None:
        """Deletes it while another exception is on its way, which a failure must not hide."""
        try:
            await self.delete()
        except SandboxError as error:
            _log.warning("the sandbox %s may be left behind: %s", self.name, error)

    async def _post(self, route: str, **options: Any) -> Status:
        body = given(self._options(**options))
        return await self._http.call(Status.from_json, "POST", f"{self._path}/{route}", body=body)

    async def start(self) -> Status:
        """Starts the next run. A live sandbox keeps its run, and a paused one resumes."""
        return await self._post("start")

    async def stop(self, *, grace: Duration | None = None, reason: str | None = None) -> Status:
        """Ends the run: the stop signal, then SIGKILL after `grace`. The exit keeps the reason."""
        return await self._post("stop", grace=span(grace), reason=reason)

    async def restart(self, *, grace: Duration | None = None, reason: str | None = None) -> Status:
        """Stops it if it is alive, and starts the next run."""
        return await self._post("restart", grace=span(grace), reason=reason)

    async def kill(
        self,
        signal: int | str | None = None,
        *,
        container: str | None = None,
        reason: str | None = None,
    ) -> Status:
        """Sends a signal like `TERM`, or else SIGKILL, after which it waits for the death."""
        return await self._post("kill", signal=signal, container=container, reason=reason)

    async def pause(self) -> Status:
        """Freezes the workloads."""
        return await self._post("pause")

    async def resume(self) -> Status:
        """Thaws the workloads."""
        return await self._post("resume")

    async def recover(
        self,
        *,
        grace: Duration | None = None,
        reason: str | None = None,
        if_revision: int | None = None,
    ) -> Status:
        """Brings it to `running` from any phase, with its id and volumes."""
        return await self._post(
            "recover", grace=span(grace), reason=reason, if_revision=if_revision
        )

    async def label(
        self, set: Mapping[str, str] | None = None, *, remove: Iterable[str] = ()
    ) -> Status:
        """Sets and removes labels in one step."""
        keys = [remove] if isinstance(remove, str) else list(remove)
        return await self._post("label", set=set, remove=keys)

    async def renew(self, ttl: Duration | None = None) -> Status:
        """Sets its deadline to `ttl` from now, or to its spec's `ttl` from now."""
        return await self._post("renew", ttl=span(ttl))

    async def replace(
        self,
        spec: Spec,
        *,
        grace: Duration | None = None,
        reason: str | None = None,
        ready_timeout: Duration | None = None,
    ) -> Status:
        """Moves it to new containers, with its id and volumes. The spec needs no name.

        Unless the new ones become ready, the old ones come back and the call fails.
        """
        body = await blocking(lambda: resolve({"name": self.name, **spec}))
        query = self._options(grace=span(grace), reason=reason, ready_timeout=span(ready_timeout))
        return await self._http.call(Status.from_json, "PUT", self._path, query, body=body)

    async def snapshot(self, image: str, *, container: str | None = None) -> ImageInfo:
        """Makes an image of a container's root file system, under this name."""
        body = given(self._options(image=image, container=container))
        path = f"{self._path}/snapshot"
        return await self._http.call(ImageInfo.from_json, "POST", path, body=body)

    async def delete(
        self, *, grace: Duration | None = None, volumes: bool = False
    ) -> Deleted | None:
        """Ends and removes it, and with `volumes` those too. `None` means that it was gone."""
        query = self._options(grace=span(grace), volumes=volumes)
        try:
            return await self._http.call(optional(Deleted.from_json), "DELETE", self._path, query)
        except ConflictError as error:
            if error.retryable:
                raise
            # The name is another sandbox's by now.
            return None
