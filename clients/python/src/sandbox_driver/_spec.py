"""Reading a spec file, and the files that a spec names, which the server never does."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Iterator, Mapping
from typing import Any, cast

from ._wire import span, words
from .errors import InvalidInputError
from .specs import Spec

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

_LIMIT = 4 << 20
_TIMES = ("ttl", "idle_timeout", "stop_grace")
_PROBE_TIMES = ("period", "timeout", "start_period")


def load_spec(path: str | os.PathLike[str]) -> Spec:
    """Reads a TOML spec, for `client.run(**spec)`. Relative paths start in its folder."""
    text = _Reader().text(path).rstrip("\r").replace("\r\n", "\n")
    try:
        spec = tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        raise InvalidInputError(f"{path}: {error}") from None
    _refuse_decimal_modes(path, text)
    return cast(Spec, _with_paths_from(os.path.dirname(os.path.abspath(path)), spec))


def resolve(spec: Mapping[str, Any]) -> dict[str, Any]:
    """The spec as the server takes it: with `env` for `env_files`, and `content` for `source`."""
    resolved, reader = _with_paths_from("", spec), _Reader()
    for container in _containers(resolved):
        _write_times(container, _TIMES)
        for key in ("readiness", "liveness"):
            if isinstance(container.get(key), dict):
                _write_times(container[key], _PROBE_TIMES)
        for key in ("command", "entrypoint"):
            if isinstance(container.get(key), str):
                words(container[key])
        from_files: dict[str, str] = {}
        for path in container.pop("env_files", []):
            from_files.update(_read_env(path, reader.text(path)))
        if from_files:
            if not isinstance(container.setdefault("env", {}), dict):
                raise InvalidInputError("env must be a table of variables")
            container["env"] = from_files | container["env"]
        for file in _tables(container, "files"):
            _fill(file, reader)
    return resolved


def _copied(value: Any) -> Any:
    """A copy that can be changed, with lists for tuples and without keys that are `None`."""
    if isinstance(value, Mapping):
        return {key: _copied(item) for key, item in value.items() if item is not None}
    return [_copied(item) for item in value] if isinstance(value, list | tuple) else value


def _list(table: dict[str, Any], key: str) -> list[Any]:
    items = table.get(key, [])
    if not isinstance(items, list):
        raise InvalidInputError(f"{key} must be a list")
    return items


def _tables(table: dict[str, Any], key: str) -> list[dict[str, Any]]:
    """The tables in a list. What else is in it is the server's to judge."""
    return [item for item in _list(table, key) if isinstance(item, dict)]


def _containers(spec: dict[str, Any]) -> list[dict[str, Any]]:
    return [spec, *_tables(spec, "containers")]


def _write_times(table: dict[str, Any], keys: tuple[str, ...]) -> None:
    table.update({key: span(table[key]) for key in keys if key in table})


def _with_paths_from(folder: str, spec: Mapping[str, Any]) -> dict[str, Any]:
    def absolute(key: str, path: object) -> str:
        if not isinstance(path, str | os.PathLike):
            raise InvalidInputError(f"{key} must be a path")
        return os.path.abspath(os.path.join(folder, path))

    def mounted(source: object) -> object:
        relative = isinstance(source, str) and not source.startswith("/")
        is_path = relative and re.match(r"\.|.*/", str(source))
        return absolute("source", source) if is_path or isinstance(source, os.PathLike) else source

    copy: dict[str, Any] = _copied(spec)
    for container in _containers(copy):
        env_files, volumes = _list(container, "env_files"), _list(container, "volumes")
        env_files[:] = [absolute("each of env_files", path) for path in env_files]
        for file in _tables(container, "files"):
            if "source" in file:
                file["source"] = absolute("a file's source", file["source"])
        for index, volume in enumerate(volumes):
            if isinstance(volume, str):
                source, colon, rest = volume.partition(":")
                volumes[index] = f"{mounted(source)}{colon}{rest}"
            elif isinstance(volume, dict) and "source" in volume:
                volume["source"] = mounted(volume["source"])
        seccomp = container.get("seccomp", "unconfined")
        if seccomp != "unconfined" and not str(seccomp).startswith("/"):
            container["seccomp"] = absolute("seccomp", seccomp)
    return copy


def _fill(file: dict[str, Any], reader: _Reader) -> None:
    if "source" in file:
        if "content" in file:
            raise InvalidInputError(f"the file {file.get('target')} has both content and a source")
        file["content"] = reader.read(file.pop("source"))
    if isinstance(file.get("content"), bytes | bytearray):
        try:
            file["content"] = file["content"].decode()
        except UnicodeDecodeError:
            file["content"] = list(file["content"])


def _read_env(path: str, text: str) -> Iterator[tuple[str, str]]:
    """Reads an env file as Docker does. An error names the line and never its text."""
    for number, line in enumerate(re.split(r"\r\n|\r|\n", text), 1):
        line = line.lstrip()
        if not line or line.startswith("#"):
            continue
        key, equals, value = line.partition("=")
        key = key if equals else key.rstrip()
        if not re.fullmatch(r"\S+", key):
            raise InvalidInputError(
                f"{path}: line {number}: expected KEY=value, with no space in the key"
            )
        if equals:
            yield key, value
        elif key in os.environ:
            yield key, os.environ[key]


class _Reader:
    """Reads files for as long as a spec has room for them."""

    def __init__(self) -> None:
        self._room = _LIMIT

    def read(self, path: str | os.PathLike[str]) -> bytes:
        try:
            with open(path, "rb") as file:
                content = file.read(self._room + 1)
        except (OSError, ValueError) as error:
            why = getattr(error, "strerror", None) or error
            raise InvalidInputError(f"cannot read {path}: {why}") from None
        self._room -= len(content)
        if self._room < 0:
            raise InvalidInputError(f"with {path}, the spec is larger than the limit of 4 MiB")
        return content

    def text(self, path: str | os.PathLike[str]) -> str:
        try:
            return self.read(path).decode("utf-8-sig")
        except UnicodeDecodeError:
            raise InvalidInputError(f"{path}: it is not UTF-8 text") from None


def _refuse_decimal_modes(path: str | os.PathLike[str], text: str) -> None:
    """Catches `mode = 400`, which is meant in octal.

    The parser does not say how a number was written, so a copy is read in which each decimal mode
    has become a float.
    """
    marked = re.sub(r"""(\bmode["']?[ \t]*=[ \t]*[0-7]+)(?![\w.:-])""", r"\1.0", text)
    for container in _containers(tomllib.loads(marked)):
        for table in _tables(container, "files") + _tables(container, "tmpfs"):
            mode = table.get("mode")
            if not isinstance(mode, float) or not re.fullmatch(r"[0-7]+\.0", str(mode)):
                continue
            decimal, octal = int(mode), int(str(int(mode)), 8)
            is_meant = _is_usual(decimal) and (not _is_usual(octal) or decimal == 0o777)
            if decimal != octal and not is_meant:
                fix = f'write 0o{decimal} or "{decimal}"'
                raise InvalidInputError(f"{path}: the mode {decimal} is a decimal number: {fix}")


def _is_usual(mode: int) -> bool:
    """Whether the owner may read, and nobody has odd rights or more than those before them."""
    special, owner, group, other = (mode >> shift & 7 for shift in (9, 6, 3, 0))
    nested = not group & ~owner and not other & ~group
    writers_read = group & 6 != 2 and other & 6 != 2
    is_shared = special == 0 or (owner == 7 and group >= 5)
    return mode <= 0o7777 and bool(owner & 4) and nested and writers_read and is_shared
