"""Writes the generated part of the package. With --check it only says whether that is current.

`models.py` and `specs.py` come from schema/openapi.json, and `_sync` comes from `_async`.
"""

from __future__ import annotations

import json
import re
import subprocess
import sys
from pathlib import Path

from schema_types import models, specs

PROJECT = Path(__file__).resolve().parent.parent
PACKAGE = PROJECT / "src" / "sandbox_driver"
OPENAPI = PROJECT.parent.parent / "schema" / "openapi.json"

WRITTEN_FOR_EACH = ("__init__.py", "channel.py", "primitives.py")
WITHOUT_ASYNC = (
    (r" *@enterable\n", ""),
    (r"\basync (def|with|for)\b", r"\1"),
    (r"\bawait ", ""),
    (r"\bAsyncByteStream\b", "SyncByteStream"),
    (r"(\b|_)Async(?=[A-Z])", r"\1"),
    (r"\b(__)?a(enter__|exit__|iter__|close|closing|iter|iter_bytes|next|read)\b", r"\1\2"),
    (r"\basynccontextmanager\b", "contextmanager"),
    (r"\bhandle_async_request\b", "handle_request"),
)


def without_async(source: str) -> str:
    for pattern, replacement in WITHOUT_ASYNC:
        source = re.sub(pattern, replacement, source)
    return source


def tidy(path: Path, source: str) -> str:
    for command in (
        ["check", "--select=F401,F811,I,UP028", "--fix-only", "--unsafe-fixes"],
        ["format"],
    ):
        source = subprocess.run(
            [sys.executable, "-m", "ruff", *command, "--quiet", f"--stdin-filename={path}"],
            input=source,
            stdout=subprocess.PIPE,
            encoding="utf-8",
            check=True,
        ).stdout
    return source


def generated() -> dict[Path, str]:
    schemas = json.loads(OPENAPI.read_bytes())["components"]["schemas"]
    sources = {
        PACKAGE / "models.py": ("schema/openapi.json", models(schemas)),
        PACKAGE / "specs.py": ("schema/openapi.json", specs(schemas)),
    }
    for path in sorted((PACKAGE / "_async").glob("*.py")):
        if path.name not in WRITTEN_FOR_EACH:
            source = without_async(path.read_text("utf-8"))
            sources[PACKAGE / "_sync" / path.name] = (f"_async/{path.name}", source)
    return {
        path: tidy(path, f"# Generated from {origin} by tools/generate.py. Do not edit.\n{source}")
        for path, (origin, source) in sources.items()
    }


def main() -> None:
    if sys.argv[1:] not in ([], ["--check"]):
        sys.exit("usage: generate.py [--check]")
    stale = {
        path: source
        for path, source in generated().items()
        if not path.exists() or path.read_text("utf-8") != source
    }
    if stale and sys.argv[1:]:
        names = ", ".join(str(path.relative_to(PACKAGE)) for path in stale)
        sys.exit(f"out of date: {names}. Run clients/python/check generate.")
    for path, source in stale.items():
        path.write_text(source, "utf-8")


if __name__ == "__main__":
    main()
