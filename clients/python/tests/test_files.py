"""Files and archives."""

from __future__ import annotations

import io
import random
import tarfile
from collections.abc import Iterator

import pytest

import sandbox_driver as sd
from sandbox_driver import Sandbox
from support import tar, unique


def test_a_path_is_taken_as_it_is_written(box: Sandbox) -> None:
    folder, name = f"/tmp/{unique()}", "a b+c%41&path=x?#é"
    box.write_file(f"{folder}/{name}", "one\r\n", mode=0o640)
    assert box.read_text(f"{folder}/{name}") == "one\r\n"
    [entry] = box.list_dir(folder)
    assert (entry.name, entry.kind, entry.size, entry.mode) == (name, "file", 5, 0o640)
    box.remove(folder, recursive=True)
    with pytest.raises(sd.PathNotFoundError):
        box.stat(folder)


def test_each_failure_has_its_class_and_reason(box: Sandbox) -> None:
    with pytest.raises(sd.PathIsDirectoryError):
        box.read_file("/etc")
    with pytest.raises(sd.PermissionDeniedError) as denied:
        box.write_file("/etc/passwd", b"", user="1000")
    assert denied.value.subject == "path"
    with pytest.raises(sd.InvalidInputError) as large:
        box.read_file("/etc/passwd", max_size=1)
    assert large.value.reason == "too_large"
    with pytest.raises(sd.InvalidInputError, match="opened with"):
        box.copy_in("/tmp", "site.tar")  # type: ignore[arg-type]


def test_an_archive_goes_in_and_out_in_pieces(box: Sandbox) -> None:
    name, content = unique(), random.Random(2).randbytes(3 << 20)
    archive = tar({name: content})
    box.copy_in("/tmp", (archive[at : at + 100_000] for at in range(0, len(archive), 100_000)))
    pieces = list(box.copy_out(f"/tmp/{name}"))
    assert len(pieces) > 1
    with tarfile.open(fileobj=io.BytesIO(b"".join(pieces))) as unpacked:
        file = unpacked.extractfile(name)
        assert file and file.read() == content


def test_a_refusal_arrives_although_the_archive_was_not_read(box: Sandbox) -> None:
    with pytest.raises(sd.PathNotFoundError):
        box.copy_in("/no/such/folder", io.BytesIO(tar({"large": bytes(24 << 20)})))


def test_the_error_of_an_archives_source_is_the_callers_own(box: Sandbox) -> None:
    def failing() -> Iterator[bytes]:
        yield tar({unique(): bytes(1 << 20)})[:2048]
        raise OSError("the disk has gone")

    with pytest.raises(OSError, match="the disk has gone"):
        box.copy_in("/tmp", failing())
