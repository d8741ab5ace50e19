"""Files and archives inside a sandbox."""

from __future__ import annotations

import os
from collections.abc import AsyncGenerator
from pathlib import PurePosixPath
from typing import Any, TypeAlias, TypedDict

from typing_extensions import Unpack

from .._decode import list_of
from .._wire import BYTES, TAR, check_archive, utf8
from ..errors import InvalidInputError
from ..models import FileInfo
from .handle import AsyncHandle
from .primitives import Source, chunks

Path: TypeAlias = str | PurePosixPath


class FileOptions(TypedDict, total=False):
    """Where and as whom a path is reached."""

    container: str | None
    """The default is the first workload."""
    user: str | None
    """Act with the rights of this `USER[:GROUP]`, by name or number."""


class AsyncFiles(AsyncHandle):
    """The calls of a sandbox that take a path in it. Each path is absolute."""

    def _at(self, path: Path, **options: Any) -> dict[str, Any]:
        return self._options(path=os.fspath(path), **options)

    async def read_file(
        self, path: Path, *, max_size: int | str | None = None, **options: Unpack[FileOptions]
    ) -> bytes:
        """The content of a regular file. One of more than `max_size`, or 16 MiB, is refused."""
        query = self._at(path, max_size=max_size, **options)
        async with self._http.open("GET", f"{self._path}/file", query) as reply:
            self._http.expect(reply, BYTES)
            return await reply.aread()

    async def read_text(
        self, path: Path, *, max_size: int | str | None = None, **options: Unpack[FileOptions]
    ) -> str:
        """The same as UTF-8 text, with its line ends as they are."""
        return (await self.read_file(path, max_size=max_size, **options)).decode()

    async def write_file(
        self,
        path: Path,
        content: bytes | str,
        *,
        mode: int | None = None,
        **options: Unpack[FileOptions],
    ) -> None:
        """Gives a file this content in one step, and makes the folders above it."""
        query = self._at(path, mode=None if mode is None else f"{mode:o}", **options)
        data = utf8(content)
        if not isinstance(data, bytes | bytearray | memoryview):
            raise InvalidInputError(f"the content must be bytes or text, not {type(data).__name__}")
        await self._http.do("PUT", f"{self._path}/file", query, bytes(data))

    async def stat(
        self, path: Path, *, follow_link: bool = False, **options: Unpack[FileOptions]
    ) -> FileInfo:
        """Describes what is at a path."""
        query = self._at(path, follow_link=follow_link, **options)
        return await self._http.call(FileInfo.from_json, "GET", f"{self._path}/stat", query)

    async def list_dir(self, path: Path, **options: Unpack[FileOptions]) -> list[FileInfo]:
        """Describes what is in a folder, by name."""
        query = self._at(path, **options)
        return await self._http.call(list_of(FileInfo.from_json), "GET", f"{self._path}/dir", query)

    async def remove(
        self, path: Path, *, recursive: bool = False, **options: Unpack[FileOptions]
    ) -> None:
        """Removes a file, a link or an empty folder, or with `recursive` any folder."""
        query = self._at(path, recursive=recursive, **options)
        await self._http.do("DELETE", f"{self._path}/file", query)

    async def copy_in(
        self,
        folder: Path,
        archive: Source,
        *,
        follow_link: bool = False,
        **options: Unpack[FileOptions],
    ) -> None:
        """Unpacks a tar archive, plain or compressed, in a folder of a container, running or not.

        The archive is bytes, a binary file or an iterable of bytes, and is sent as it is read.
        """
        check_archive(archive)
        query = self._at(folder, follow_link=follow_link, **options)
        await self._http.do("PUT", f"{self._path}/archive", query, chunks(archive))

    async def copy_out(
        self, path: Path, *, follow_link: bool = False, **options: Unpack[FileOptions]
    ) -> AsyncGenerator[bytes]:
        """A tar archive of a path, in pieces. One that breaks off raises an error.

        The workload decides what is in it, so unpack it with care.
        """
        query = self._at(path, follow_link=follow_link, **options)
        async with self._http.open("GET", f"{self._path}/archive", query) as reply:
            self._http.expect(reply, TAR)
            async for chunk in reply.aiter_bytes():
                yield chunk
