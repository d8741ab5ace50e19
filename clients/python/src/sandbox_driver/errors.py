"""The errors of every call: one class for each kind that the server knows."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

__all__ = [
    "AlreadyExistsError",
    "CommandNotFoundError",
    "ConflictError",
    "ImageNotFoundError",
    "InvalidInputError",
    "NotFoundError",
    "PathIsDirectoryError",
    "PathNotFoundError",
    "PermissionDeniedError",
    "PortRefusedError",
    "RegistryError",
    "RuntimeFailedError",
    "SandboxError",
    "StartFailedError",
    "StoreError",
    "TimedOutError",
    "UnreachableError",
    "UnsupportedError",
    "WrongPhaseError",
]


class SandboxError(Exception):
    """A failed call. A kind from a later server has this class, and keeps its word in `kind`."""

    kind: str = "other"
    """What went wrong, in the server's word."""

    def __init__(
        self,
        message: str,
        *,
        outcome_unknown: bool = False,
        permanent: bool = False,
        subject: str | None = None,
        reason: str | None = None,
    ) -> None:
        super().__init__(message)
        self.message = message
        """The cause, for people."""
        self.outcome_unknown = outcome_unknown
        """Whether the call may have taken effect. Ask for the status to find out."""
        self.subject = subject
        """What inside the sandbox it is about: `program`, `workdir`, `user`, `path` or `guest`."""
        self.reason = reason
        """What is the matter with the subject, such as `not_found` or `too_large`."""
        self._permanent = permanent

    @property
    def retryable(self) -> bool:
        """Whether the same call may succeed later, with nobody changing anything."""
        return self.kind in ("unreachable", "timeout", "conflict") and not self._permanent


class NotFoundError(SandboxError):
    """The server says that there is no sandbox of that name."""

    kind = "not_found"


class AlreadyExistsError(SandboxError):
    """The name is taken."""

    kind = "already_exists"


class InvalidInputError(SandboxError):
    """A spec, URL or option is malformed or past a limit."""

    kind = "invalid_input"


class UnsupportedError(SandboxError):
    """The server or its runtime cannot do this. The message names the field or the call."""

    kind = "unsupported"


class ImageNotFoundError(SandboxError):
    """The runtime does not have the image."""

    kind = "image_not_found"


class PathNotFoundError(SandboxError):
    """The container has no such file or folder."""

    kind = "path_not_found"


class CommandNotFoundError(SandboxError):
    """The container has no detached command with that id."""

    kind = "command_not_found"


class RegistryError(SandboxError):
    """A registry refused the pull, or could not be reached."""

    kind = "registry"


class StartFailedError(SandboxError):
    """A command could not be started."""

    kind = "start_failed"


class WrongPhaseError(SandboxError):
    """The sandbox is in a phase where the call makes no sense."""

    kind = "wrong_phase"


class ConflictError(SandboxError):
    """Another operation holds the sandbox, or changed it first, or the name has another id."""

    kind = "conflict"


class UnreachableError(SandboxError):
    """The server or its runtime cannot be asked. This says nothing about any sandbox."""

    kind = "unreachable"


class PermissionDeniedError(SandboxError):
    """The token is refused, the server does not allow this, or a path is closed to the user."""

    kind = "permission_denied"


class TimedOutError(SandboxError):
    """The deadline passed."""

    kind = "timeout"


class StoreError(SandboxError):
    """The server's state folder cannot be read or written."""

    kind = "store"


class RuntimeFailedError(SandboxError):
    """The runtime answered with an error, or with something that makes no sense."""

    kind = "runtime"


class PathIsDirectoryError(SandboxError):
    """A path in a container is a folder, where a file is needed."""

    kind = "is_a_directory"


class PortRefusedError(SandboxError):
    """Nothing in the sandbox listens on that port."""

    kind = "connection_refused"


_CLASSES = {cls.kind: cls for cls in SandboxError.__subclasses__()}


def error_from_json(body: Any) -> SandboxError:
    """The error that the server describes. Raises `ValueError` if `body` is something else."""
    if not isinstance(body, Mapping):
        raise ValueError("an error is not an object")
    kind, message = body.get("kind"), body.get("message")
    if not isinstance(kind, str) or not isinstance(message, str):
        raise ValueError("an error lacks its kind or message")
    error = _CLASSES.get(kind, SandboxError)(
        message,
        outcome_unknown=bool(body.get("outcome_unknown")),
        permanent=bool(body.get("permanent")),
        subject=body.get("subject"),
        reason=body.get("reason"),
    )
    error.kind = kind
    return error
