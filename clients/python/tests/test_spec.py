"""What the client makes of a spec before it sends it."""

from __future__ import annotations

from datetime import timedelta
from pathlib import Path
from typing import Any

import pytest

from sandbox_driver import InvalidInputError, load_spec
from sandbox_driver._spec import resolve


def test_env_files_are_read_as_docker_does(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setenv("INHERITED", "mine")
    monkeypatch.delenv("ABSENT", raising=False)
    first, second = tmp_path / "first", tmp_path / "second"
    first.write_bytes(b'\xef\xbb\xbfA="a" # b \r\n  # c\r\nINHERITED \nABSENT\nB=1\rC=1\nD==\n')
    second.write_text("B=2\nC=2\n")
    spec = {"containers": [{"env_files": [first, str(second)], "env": {"C": "3"}}]}
    env = {"A": '"a" # b ', "INHERITED": "mine", "B": "2", "C": "3", "D": "="}
    assert resolve(spec) == {"containers": [{"env": env}]}
    assert spec["containers"][0]["env"] == {"C": "3"}


def test_times_and_bytes_are_written_as_the_server_reads_them() -> None:
    files = [{"content": b"text"}, {"content": b"\xff"}]
    spec = {"ttl": timedelta(minutes=1), "readiness": {"period": 0.1}, "files": files, "user": None}
    assert resolve(spec) == {
        "ttl": "60000ms",
        "readiness": {"period": "100ms"},
        "files": [{"content": "text"}, {"content": [255]}],
    }


@pytest.mark.parametrize(
    ("content", "why"),
    [
        (b"A=1\nmy hunter2=1\n", "line 2: expected KEY=value"),
        (b"A=hunter2\xff", "not UTF-8"),
        (b"#" * (2 << 20) + b"#", "larger than the limit of 4 MiB"),
    ],
    ids=["line", "encoding", "size"],
)
def test_a_bad_env_file_is_named_and_not_quoted(tmp_path: Path, content: bytes, why: str) -> None:
    path = tmp_path / "bad.env"
    path.write_bytes(content)
    with pytest.raises(InvalidInputError, match=why) as raised:
        resolve({"env_files": [path, path]})
    assert str(path) in str(raised.value) and "hunter2" not in str(raised.value)


@pytest.mark.parametrize(
    ("spec", "why"),
    [
        ({"env_files": "app.env"}, "env_files must be a list"),
        ({"files": [{"source": "no-such-file"}]}, "cannot read .*no-such-file"),
        ({"files": [{"target": "/a", "source": "a", "content": ""}]}, "/a has both"),
        ({"command": "sleep 60"}, "list of words"),
    ],
)
def test_a_bad_spec_is_refused_with_its_cause(spec: dict[str, Any], why: str) -> None:
    with pytest.raises(InvalidInputError, match=why):
        resolve(spec)


def test_a_spec_file_may_come_from_windows_and_has_its_paths_beside_it(tmp_path: Path) -> None:
    text = """\ufeffvolumes = ["named:/a", "./here:/b:ro", { source = "sub/there", target = "/c" }]
seccomp = "profile.json"
files = [{ target = "/d", source = "key", mode = 420 }, { target = "/e", content = '''
mode = 400
''' }]
"""
    (tmp_path / "spec.toml").write_bytes(text.replace("\n", "\r\n").encode())
    assert load_spec(tmp_path / "spec.toml") == {
        "volumes": [
            "named:/a",
            f"{tmp_path}/here:/b:ro",
            {"source": f"{tmp_path}/sub/there", "target": "/c"},
        ],
        "seccomp": f"{tmp_path}/profile.json",
        "files": [
            {"target": "/d", "source": f"{tmp_path}/key", "mode": 0o644},
            {"target": "/e", "content": "mode = 400\n"},
        ],
    }


@pytest.mark.parametrize(
    ("text", "why"),
    [('files = [{ target = "/a", mode = 400 }]', "write 0o400"), ("\nenv = hunter2", "line 2")],
)
def test_a_bad_spec_file_is_refused(tmp_path: Path, text: str, why: str) -> None:
    (tmp_path / "spec.toml").write_text(text)
    with pytest.raises(InvalidInputError, match=why) as raised:
        load_spec(tmp_path / "spec.toml")
    assert "hunter2" not in str(raised.value)
