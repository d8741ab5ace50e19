# Generated from _async/client.py by tools/generate.py. Do not edit.
"""The client of one server."""

from __future__ import annotations

import builtins
import os
import secrets
from collections.abc import Generator, Mapping, Sequence
from typing import Any

from typing_extensions import Self, Unpack

from .._decode import list_of, optional
from .._endpoint import Endpoint
from .._spec import resolve
from .._wire import Duration, given, segment, span, was_sent
from ..errors import InvalidInputError, SandboxError
from ..events import Event
from ..models import Deleted, DriverInfo, Leftover, Status, VolumeInfo
from ..specs import SpecOptions
from .http import Http
from .images import Images
from .primitives import blocking, undone_if_interrupted, uninterrupted
from .sandbox import Sandbox
from .watch import watch

_STARTING_SECONDS = 600


class Client:
    """A client of `sandboxctl serve`. It connects on first use, and can be shared.

    Args:
        url: `http://…`, `https://…` or `http+unix:///path`. The default is `SANDBOX_RUNTIME` if
            that is such a URL, and else the socket in the state folder.
        token: The default is `SANDBOX_TOKEN`.
        ca_file: The only certificates to trust. The default is `SANDBOX_CA_FILE`, if that is set.
        patience: A call fails once the server has given no sign of life for about this many
            seconds. It is no limit on how long a call takes.
    """

    def __init__(
        self,
        url: str | None = None,
        token: str | None = None,
        ca_file: str | os.PathLike[str] | None = None,
        *,
        patience: float = 30,
    ) -> None:
        self._http = Http(Endpoint.resolve(url, token, ca_file, patience))
        self.url = self._http.endpoint.url
        self.images = Images(self._http)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.url}>"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def close(self) -> None:
        """Closes its connections, and leaves every sandbox as it is."""
        self._http.close()

    def run(
        self,
        image: str | None = None,
        command: Sequence[str] | None = None,
        **spec: Unpack[SpecOptions],
    ) -> Sandbox:
        """Creates and starts a sandbox. If its command cannot start, it is deleted again.

        The keywords are the keys of a spec. Without a `name` it gets a random one.

        After an error that is `retryable` or has `outcome_unknown`, the server may have kept the
        sandbox. One with a random name is then deleted. The message names one that may be left.
        """
        return self._run({"image": image, "command": command, **spec})

    def _run(
        self, spec: Mapping[str, Any], *, has_random_name: bool = False, volumes: bool = False
    ) -> Sandbox:
        box = self._create(spec, start=True, has_random_name=has_random_name, volumes=volumes)
        if box._first_status.phase == "starting":
            # This server replies before the tasks run, and the caller's next call would fail.
            try:
                box.wait_for(lambda status: status.phase != "starting", _STARTING_SECONDS)
            except BaseException:
                uninterrupted(box._discard)
                raise
        return box

    def create(
        self,
        image: str | None = None,
        command: Sequence[str] | None = None,
        **spec: Unpack[SpecOptions],
    ) -> Sandbox:
        """Like `run`, but it starts nothing."""
        return self._create({"image": image, "command": command, **spec}, start=False)

    def _create(
        self,
        spec: Mapping[str, Any],
        *,
        start: bool,
        has_random_name: bool = False,
        volumes: bool = False,
    ) -> Sandbox:
        """`volumes` is for the deletion of a sandbox that a failure has left."""
        body = blocking(lambda: resolve(spec))
        has_random_name |= "name" not in body
        name = body.setdefault("name", f"sandbox-{secrets.token_hex(6)}")

        def is_left_after(error: SandboxError) -> bool:
            if not (error.outcome_unknown or (error.retryable and was_sent(error))):
                return False
            if not has_random_name:
                # A sandbox of that name may be an earlier one, or somebody else's.
                return True
            try:
                # If there is none, a call whose reply was lost may yet make it.
                return self.delete(name, volumes=volumes) is None and error.outcome_unknown
            except SandboxError:
                return True

        def make() -> Sandbox:
            try:
                status = self._http.call(
                    Status.from_json, "POST", "/v1/sandboxes", {"start": start}, body=body
                )
            except SandboxError as error:
                if is_left_after(error):
                    # The caller may not know the name, and has no other way to look for it.
                    error.message += f" (the sandbox {name} may exist)"
                    error.args = (error.message,)
                raise
            return Sandbox(self._http, status)

        return undone_if_interrupted(make, Sandbox._discard)

    def get(self, name: str) -> Sandbox:
        """The sandbox that has this name now. Raises `NotFoundError` if there is none."""
        return self.sandbox(self.status(name))

    def sandbox(self, status: Status) -> Sandbox:
        """The sandbox that a status is of, such as one from `list` or `watch`."""
        return Sandbox(self._http, status)

    def status(self, name: str) -> Status:
        """The status of the sandbox that has this name now."""
        path = f"/v1/sandboxes/{segment('sandbox name', name)}"
        return self._http.call(Status.from_json, "GET", path)

    def list(self, selector: str | None = None) -> builtins.list[Status]:
        """The status of every sandbox, or of those whose labels match, by name."""
        query = {"selector": selector}
        return self._http.call(list_of(Status.from_json), "GET", "/v1/sandboxes", query)

    def watch(self, *, name: str | None = None, selector: str | None = None) -> Generator[Event]:
        """Every status, then `Synced`, then each change, without end.

        After a lost connection it gives `Blind`, connects again, gives what has changed
        meanwhile, and then `Synced`. It raises only if it cannot begin, or is refused.
        """
        return watch(self._http, name, selector)

    def delete(
        self, name: str, *, grace: Duration | None = None, volumes: bool = False
    ) -> Deleted | None:
        """Deletes whichever sandbox has this name. `None` means that there was none."""
        path = f"/v1/sandboxes/{segment('sandbox name', name)}"
        query = {"grace": span(grace), "volumes": volumes}
        return self._http.call(optional(Deleted.from_json), "DELETE", path, query)

    def delete_selected(
        self, selector: str, *, grace: Duration | None = None, volumes: bool = False
    ) -> builtins.list[Deleted]:
        """Deletes each sandbox whose labels match now. The first failure is raised at the end."""
        if not selector.strip():
            raise InvalidInputError("the selector is empty, and would select every sandbox")
        deleted, failure = [], None
        for status in self.list(selector):
            try:
                if gone := self.sandbox(status).delete(grace=grace, volumes=volumes):
                    deleted.append(gone)
            except SandboxError as error:
                failure = failure or error
        if failure:
            raise failure
        return deleted

    def info(self) -> DriverInfo:
        """The runtime's version, and what the server can do and know there."""
        return self._http.call(DriverInfo.from_json, "GET", "/v1/info")

    def volume(self, name: str) -> VolumeInfo | None:
        """Describes a named volume, if there is one."""
        path = f"/v1/volumes/{segment('volume name', name)}"
        return self._http.call(optional(VolumeInfo.from_json), "GET", path)

    def gc(self, *, dry_run: bool = False) -> builtins.list[Leftover]:
        """Removes the containers that interrupted operations left behind, and lists them."""
        body = given({"dry_run": dry_run})
        return self._http.call(list_of(Leftover.from_json), "POST", "/v1/gc", body=body)

    def adopt(self) -> builtins.list[Status]:
        """Rebuilds the server's records from their containers, after its state folder was lost."""
        return self._http.call(list_of(Status.from_json), "POST", "/v1/adopt")
