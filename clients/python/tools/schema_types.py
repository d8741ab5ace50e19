"""Python types from JSON Schemas: dataclasses for what comes, and TypedDicts for what is sent."""

from __future__ import annotations

import textwrap
from typing import Any

Schema = dict[str, Any]

REPLIES = (
    "Status",
    "Deleted",
    "DetachedCommand",
    "DriverInfo",
    "ExecResult",
    "FileInfo",
    "ImageInfo",
    "ImageSummary",
    "Leftover",
    "Stats",
    "VolumeInfo",
)
SCALARS = {"string": "str", "integer": "int", "number": "float", "boolean": "bool", "null": "None"}
# These may hold secrets, so `repr` leaves them out.
SECRET_FIELDS = ("command", "entrypoint", "env")
# The client takes more for these than the server does, and converts it.
WIDER_FIELDS = {
    **dict.fromkeys(("ttl", "idle_timeout", "stop_grace"), "Duration | None"),
    **dict.fromkeys(("period", "timeout", "start_period"), "Duration | None"),
    "content": "str | bytes | Sequence[int] | None",
    "env_files": "Sequence[str | PathLike[str]]",
}


def docstring(text: str | None, indent: str = "    ") -> str:
    if not text:
        return ""
    text = " ".join(text.split("\n\n")[0].split()).replace("\\", "\\\\").replace('"""', "'''")
    lines = textwrap.wrap(f'"""{text} """'.replace('. """', '."""'), 97 - len(indent))
    return "".join(f"{indent}{line}\n" for line in lines)


def union(types: list[str]) -> str:
    return " | ".join(sorted(dict.fromkeys(types), key=lambda each: each == "None"))


def words_of(schema: Schema) -> list[str]:
    """The words of an enum, however it is written."""
    if "const" in schema:
        return [schema["const"]]
    branches = schema.get("oneOf") or schema.get("anyOf") or []
    return list(schema.get("enum", [])) + [word for each in branches for word in words_of(each)]


class Types:
    """Walks schemas, and collects a definition for each named type that it meets."""

    sequence, mapping = "list", "dict"

    def __init__(self, schemas: dict[str, Schema]) -> None:
        self.schemas = schemas
        self.definitions: dict[str, str] = {}
        self.begun: set[str] = set()

    def target(self, schema: Schema) -> tuple[str, Schema]:
        name = schema["$ref"].rpartition("/")[2]
        return name, self.schemas[name]

    def of(self, schema: Schema, name: str) -> str:
        """The annotation for a schema. `name` is for a class, should it need one."""
        if "$ref" in schema:
            name, schema = self.target(schema)
            return self.named(name.removesuffix("Input"), schema)
        if "properties" in schema:
            if name not in self.begun:
                self.begun.add(name)
                self.definitions[name] = self.record(name, schema)
            return union([name] + ["None"] * ("null" in schema["type"]))
        if words := words_of(schema):
            return self.words(words)
        if branches := schema.get("anyOf") or schema.get("oneOf"):
            return union([self.of(each, name) for each in self.usable(branches)])
        kinds = schema["type"] if isinstance(schema["type"], list) else [schema["type"]]
        return union([self.plain(kind, schema, name) for kind in kinds])

    def named(self, name: str, schema: Schema) -> str:
        annotation = self.of(schema, name)
        if not annotation.startswith("Literal"):
            return annotation
        text = docstring(schema.get("description"), "")
        self.definitions[name] = f"{name}: TypeAlias = {annotation}\n{text}"
        return name

    def plain(self, kind: str, schema: Schema, name: str) -> str:
        if kind == "array":
            return f"{self.sequence}[{self.of(schema['items'], name)}]"
        if kind == "object":
            return f"{self.mapping}[str, {self.of(schema['additionalProperties'], name)}]"
        return SCALARS[kind]

    def usable(self, branches: list[Schema]) -> list[Schema]:
        return branches

    def words(self, words: list[str]) -> str:
        return f"Literal[{', '.join(map(repr, words))}]"

    def record(self, name: str, schema: Schema) -> str:
        raise NotImplementedError


class Replies(Types):
    def usable(self, branches: list[Schema]) -> list[Schema]:
        # The server writes a table, where it would also read text.
        return [each for each in branches if "properties" in each] or branches

    def named(self, name: str, schema: Schema) -> str:
        # It writes a signal's number, where it would also read its name.
        return "int" if name == "Signal" else super().named(name, schema)

    def plain(self, kind: str, schema: Schema, name: str) -> str:
        is_time = kind == "string" and schema.get("format") == "date-time"
        return "datetime" if is_time else super().plain(kind, schema, name)

    def words(self, words: list[str]) -> str:
        return super().words(words) + " | str"

    def flattened(self, schema: Schema) -> tuple[dict[str, Schema], set[str]]:
        """The fields of all the variants of an object, and which of them each variant has."""
        fields, required = dict(schema.get("properties", {})), set(schema.get("required", []))
        if "$ref" in schema:
            more, needed = self.flattened(self.target(schema)[1])
            fields, required = fields | more, required | needed
        variants = [self.flattened(each) for each in schema.get("oneOf", [])]
        for more, _ in variants:
            for key, field in more.items():
                words = words_of(fields.get(key, {})) + words_of(field)
                fields[key] = {"enum": words} if words else field
        if variants:
            required |= set.intersection(*(needed for _, needed in variants))
        return fields, required

    def record(self, name: str, schema: Schema) -> str:
        fields, required = self.flattened(schema)
        text = f"@dataclass(frozen=True, kw_only=True)\nclass {name}(Model):\n"
        text += docstring(schema.get("description")) + "\n"
        for key, field in fields.items():
            annotation = self.of(field, name + key.title().replace("_", ""))
            settings = ["repr=False"] * (key in SECRET_FIELDS)
            if annotation.endswith("None"):
                settings.append("default=None")
            elif annotation.startswith(("list", "dict")):
                settings.append(f"default_factory={annotation[:4]}")
            elif field.get("default") is not None:
                settings.append(f"default={field['default']!r}")
            elif annotation == "bool" and key not in required:
                settings.append("default=False")
            elif key not in required:
                annotation += " | None"
                settings.append("default=None")
            value = f" = field({', '.join(settings)})" if settings else ""
            if len(settings) == 1 and settings[0].startswith("default="):
                value = " = " + settings[0].removeprefix("default=")
            text += f"    {key}: {annotation}{value}\n{docstring(field.get('description'))}"
        return text


class Requests(Types):
    sequence, mapping = "Sequence", "Mapping"

    def record(self, name: str, schema: Schema, base: str = "TypedDict") -> str:
        text = f"class {name}({base}, total=False):\n{docstring(schema.get('description'))}\n"
        for key, field in schema["properties"].items():
            annotation = WIDER_FIELDS.get(key) or self.of(field, name + key.title())
            if (name, key) == ("File", "source"):
                annotation = "str | PathLike[str] | None"
            if key in schema.get("required", []):
                annotation = f"Required[{annotation}]"
            text += f"    {key}: {annotation}\n{docstring(field.get('description'))}"
        return text


def models(schemas: dict[str, Schema]) -> str:
    types = Replies(schemas)
    for name in REPLIES:
        types.of({"$ref": name}, name)
    return (
        '"""What the server says. An unknown word is kept, so each may be any `str`."""\n'
        "from __future__ import annotations\n"
        "from dataclasses import dataclass, field\n"
        "from datetime import datetime\n"
        "from typing import Literal, TypeAlias\n"
        "from ._decode import Model\n"
    ) + "\n".join(types.definitions.values())


def specs(schemas: dict[str, Schema]) -> str:
    types = Requests(schemas)
    fields = dict(schemas["SandboxSpecInput"]["properties"])
    # These two are the positional arguments of `run`, and so cannot be among its keywords.
    first = {key: fields.pop(key) for key in ("image", "command")}
    options = {"description": "The keys of a spec other than `image` and `command`."}
    whole = {"description": schemas["SandboxSpecInput"].get("description")}
    last = [
        types.record("SpecOptions", options | {"properties": fields}),
        types.record("Spec", whole | {"properties": first}, "SpecOptions"),
    ]
    types.of({"$ref": "Credentials"}, "Credentials")
    return (
        '"""What is sent to the server, as plain dictionaries."""\n'
        "from collections.abc import Mapping, Sequence\n"
        "from os import PathLike\n"
        "from typing import Literal, TypeAlias\n"
        "from typing_extensions import Required, TypedDict\n"
        "from ._wire import Duration\n"
    ) + "\n".join([*types.definitions.values(), *last])
