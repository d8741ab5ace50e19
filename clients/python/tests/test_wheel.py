"""The wheel, installed outside the checkout: the examples of the docs, and a whole evaluation."""

from __future__ import annotations

import json
import os
import re
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from sandbox_driver import Client
from support import ROOT, image, unique

PROJECT = ROOT / "clients/python"
PAGES = ["README.md", "docs/python.md", "clients/python/README.md"]


def examples(page: str) -> list[str]:
    text = (ROOT / page).read_text("utf-8")
    return re.findall(r"^```python\n(.*?)^```$", text, re.DOTALL | re.MULTILINE)


class Venv:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.python = folder / "venv/bin/python"
        self.uv("build", "--wheel", "--no-build-isolation", "--out-dir", folder, PROJECT)
        [self.wheel] = folder.glob("*.whl")
        self.uv("venv", "--python", sys.executable, folder / "venv")
        self.install("")

    def uv(self, *arguments: str | Path) -> None:
        self.call(sys.executable, "-m", "uv", "--quiet", *arguments)

    def install(self, extras: str) -> None:
        pins = PROJECT / "tools/requirements.txt"
        self.uv("pip", "install", "--python", self.python, "-c", pins, f"{self.wheel}{extras}")

    def call(self, *command: str | Path) -> str:
        # Inspect keeps its traces and buffers in the user's folders.
        env = os.environ | {"XDG_DATA_HOME": str(self.folder)}
        env.pop("PYTHONPYCACHEPREFIX", None)
        ran = subprocess.run(command, cwd=self.folder, env=env, capture_output=True, text=True)
        assert ran.returncode == 0, ran.stdout + ran.stderr
        return ran.stdout


@pytest.fixture(scope="module")
def venv(tmp_path_factory: pytest.TempPathFactory) -> Venv:
    return Venv(tmp_path_factory.mktemp("wheel"))


def test_the_wheel_is_typed_and_has_its_licences(venv: Venv) -> None:
    with zipfile.ZipFile(venv.wheel) as wheel:
        names = {Path(name).name for name in wheel.namelist()}
    assert {"py.typed", "LICENSE-MIT", "LICENSE-APACHE"} <= names
    where = venv.call(venv.python, "-c", "import sandbox_driver; print(sandbox_driver.__file__)")
    assert where.startswith(str(venv.folder))


def test_the_first_example_of_the_readme_shows_why_its_sandbox_ended(venv: Venv) -> None:
    assert examples("README.md"), "README.md has no Python example"
    printed = venv.call(venv.python, "-c", examples("README.md")[0])
    assert all(word in printed for word in ("Linux", "root:", "requested"))


# Those that need the extra come last, so that the others run without it.
EXAMPLES = sorted(
    ((page, number, code) for page in PAGES for number, code in enumerate(examples(page), 1)),
    key=lambda example: "inspect_ai" in example[2],
)


@pytest.mark.parametrize("code", [e[2] for e in EXAMPLES], ids=[f"{e[0]}:{e[1]}" for e in EXAMPLES])
def test_an_example_runs(venv: Venv, code: str) -> None:
    if "inspect_ai" in code:
        venv.install("[inspect]")
    venv.call(venv.python, "-c", code)


def test_an_evaluation_is_told_that_its_sandbox_ran_out_of_memory(
    venv: Venv, client: Client
) -> None:
    mark, spec = unique(), venv.folder / "hungry.toml"
    spec.write_text(f"""image = "{image()}"
command = ["sh", "-c", "mkfifo /tmp/grow; read line </tmp/grow; exec tail /dev/zero"]
readiness = {{ exec = ["test", "-p", "/tmp/grow"] }}
memory = "32Mi"
labels = {{ mark = "{mark}" }}
""")
    venv.install("[inspect]")
    printed = venv.call(venv.python, PROJECT / "tests/evaluation.py", spec)
    report = json.loads(printed.splitlines()[-1])
    notes, (kind, message) = report["tools"]
    assert (notes, kind) == ("hello", "sandbox_unavailable")
    assert "has died: cause oom_killed, code 137" in message
    [warning] = report["warnings"]
    assert warning.endswith(message)
    assert client.list(f"mark={mark}") == []
