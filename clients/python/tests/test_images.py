"""Images. There is no registry to pull from, so a scripted server plays the pulls."""

from __future__ import annotations

import hashlib
import io
import json
import platform

import pytest

import sandbox_driver as sd
from sandbox_driver import Client, Sandbox
from support import Reply, events, scripted, tar, unique


def test_a_snapshot_is_an_image_until_it_is_removed(client: Client, box: Sandbox) -> None:
    name = f"localhost/{unique()}:1"
    made = box.snapshot(name)
    assert client.images.inspect(name).id == made.id
    assert [each.id for each in client.images.list() if name in each.names] == [made.id]
    client.images.remove(name)
    with pytest.raises(sd.ImageNotFoundError):
        client.images.inspect(name)


def test_an_archive_of_images_is_loaded_from_a_file(client: Client) -> None:
    name = f"localhost/{unique()}:1"
    assert client.images.load(image_archive(name)) == [name]
    assert client.images.inspect(name).command == ["/hello"]
    client.images.remove(name)


def image_archive(name: str) -> io.BytesIO:
    """What `docker save` makes of an image with one file."""
    layer = tar({"hello": name.encode()})
    config = {
        "architecture": {"x86_64": "amd64", "aarch64": "arm64"}[platform.machine()],
        "os": "linux",
        "config": {"Cmd": ["/hello"]},
        "rootfs": {"type": "layers", "diff_ids": [f"sha256:{hashlib.sha256(layer).hexdigest()}"]},
    }
    manifest = [{"Config": "config.json", "RepoTags": [name], "Layers": ["layer.tar"]}]
    files = {"config.json": config, "manifest.json": manifest}
    texts = {path: json.dumps(body).encode() for path, body in files.items()}
    return io.BytesIO(tar({"layer.tar": layer, **texts}))


def test_a_pull_reports_its_progress_and_how_it_ends() -> None:
    progress = {"event": "progress", "layer": "abc", "done": 1, "total": None}
    refused = {"event": "error", "error": {"kind": "registry", "message": "no such image"}}
    replies = [
        Reply(200, {"id": "sha256:1"}),
        events(progress, {"event": "later"}, {"event": "pulled", "image": {"id": "sha256:2"}}),
        events(refused),
        events(progress),
    ]
    seen: list[sd.PullProgress] = []
    with scripted(lambda _: replies.pop(0)) as server, Client(server.url) as client:
        assert (
            client.images.pull("a", credentials={"username": "u", "password": "p"}).id == "sha256:1"
        )
        assert client.images.pull("a", on_progress=seen.append).id == "sha256:2"
        assert seen == [sd.PullProgress("abc", 1, None)]
        with pytest.raises(sd.RegistryError):
            client.images.pull("a", on_progress=seen.append)
        with pytest.raises(sd.UnreachableError, match="cut off") as raised:
            client.images.pull("a", on_progress=seen.append)
        assert raised.value.outcome_unknown
    assert server.requests[:2] == ["POST /v1/images/pull", "POST /v1/images/pull?progress=true"]


def test_the_server_reads_a_pull_and_refuses_a_name_that_is_none(client: Client) -> None:
    with pytest.raises(sd.InvalidInputError, match="Not An Image"):
        client.images.pull("Not An Image", credentials={"username": "u", "password": "p"})
    with pytest.raises(sd.InvalidInputError, match="Not An Image"):
        client.images.pull("Not An Image", on_progress=print)
