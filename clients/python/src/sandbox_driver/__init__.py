"""A client of `sandboxctl serve`: sandboxes whose status says why they ended.

with Client() as client, client.run("busybox", ["sleep", "3600"]) as box:
    print(box.exec(["uname"]).stdout)
"""

from ._async.client import AsyncClient
from ._async.sandbox import AsyncSandbox
from ._async.sessions import AsyncConnection, AsyncProcess
from ._spec import load_spec
from ._sync.client import Client
from ._sync.sandbox import Sandbox
from ._sync.sessions import Connection, Process
from .errors import (
    AlreadyExistsError,
    CommandNotFoundError,
    ConflictError,
    ImageNotFoundError,
    InvalidInputError,
    NotFoundError,
    PathIsDirectoryError,
    PathNotFoundError,
    PermissionDeniedError,
    PortRefusedError,
    RegistryError,
    RuntimeFailedError,
    SandboxError,
    StartFailedError,
    StoreError,
    TimedOutError,
    UnreachableError,
    UnsupportedError,
    WrongPhaseError,
)
from .events import Blind, Changed, Event, Synced, Unreadable, Unselected
from .models import Deleted, ExecResult, Exit, Status
from .output import ExecOutput, Output, PullProgress
from .specs import Spec

__all__ = [
    "AlreadyExistsError",
    "AsyncClient",
    "AsyncConnection",
    "AsyncProcess",
    "AsyncSandbox",
    "Blind",
    "Changed",
    "Client",
    "CommandNotFoundError",
    "ConflictError",
    "Connection",
    "Deleted",
    "Event",
    "ExecOutput",
    "ExecResult",
    "Exit",
    "ImageNotFoundError",
    "InvalidInputError",
    "NotFoundError",
    "Output",
    "PathIsDirectoryError",
    "PathNotFoundError",
    "PermissionDeniedError",
    "PortRefusedError",
    "Process",
    "PullProgress",
    "RegistryError",
    "RuntimeFailedError",
    "Sandbox",
    "SandboxError",
    "Spec",
    "StartFailedError",
    "Status",
    "StoreError",
    "Synced",
    "TimedOutError",
    "UnreachableError",
    "Unreadable",
    "Unselected",
    "UnsupportedError",
    "WrongPhaseError",
    "load_spec",
]
