"""Turning the server's JSON into the dataclasses of `models`."""

from __future__ import annotations

import dataclasses
import functools
import re
import types
import typing
from collections.abc import Callable, Mapping
from datetime import datetime
from typing import Any, TypeVar

T = TypeVar("T")
M = TypeVar("M", bound="Model")

MALFORMED = (ValueError, TypeError, KeyError)
"""What decoding raises for JSON of another shape."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Model:
    """Something that the server says."""

    raw: Mapping[str, Any] = dataclasses.field(default_factory=dict, repr=False, compare=False)
    """The JSON as it came, with the fields of later servers."""

    @classmethod
    def from_json(cls: type[M], body: Any) -> M:
        """Reads the server's JSON. Unknown fields stay in `raw`, and unknown words as they are."""
        if not isinstance(body, dict):
            raise ValueError(f"{cls.__name__} is not an object")
        owner: type = cls
        fields = {
            name: read(body[name])
            for name, read in _readers(owner).items()
            if body.get(name) is not None
        }
        return cls(raw=body, **fields)


def list_of(read: Callable[[Any], T]) -> Callable[[Any], list[T]]:
    """A reader of a list, from that of its items."""

    def read_list(body: Any) -> list[T]:
        if not isinstance(body, list):
            raise ValueError("a list is expected")
        return [read(item) for item in body]

    return read_list


def optional(read: Callable[[Any], T]) -> Callable[[Any], T | None]:
    """A reader that also takes `null`."""
    return lambda body: None if body is None else read(body)


def read_time(text: str) -> datetime:
    """An RFC 3339 time. Python 3.10 takes no `Z`, and a fraction only of 3 or 6 digits."""
    text = re.sub(r"\.(\d+)", lambda found: f".{found[1]:0<6.6}", text)
    return datetime.fromisoformat(text.replace("Z", "+00:00"))


@functools.cache
def _readers(cls: type) -> dict[str, Callable[[Any], Any]]:
    hints = typing.get_type_hints(cls)
    return {name: _reader(hint) for name, hint in hints.items() if name != "raw"}


def _reader(hint: Any) -> Callable[[Any], Any]:
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin in (typing.Union, types.UnionType):
        # The generator puts the alternative that needs reading first.
        return _reader(arguments[0])
    if origin is list:
        return list_of(_reader(arguments[0]))
    if hint is datetime:
        return read_time
    if origin is None and isinstance(hint, type) and issubclass(hint, Model):
        return hint.from_json
    return lambda value: value
