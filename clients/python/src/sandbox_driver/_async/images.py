"""The runtime's images."""

from __future__ import annotations

import builtins
from collections.abc import Callable
from contextlib import aclosing
from typing import Any

from .._decode import list_of
from .._wire import SILENCE, check_archive, given
from ..errors import SandboxError, UnreachableError, error_from_json
from ..models import ImageInfo, ImageSummary
from ..output import PullProgress
from ..specs import Credentials
from .http import AsyncHttp
from .primitives import Source, chunks


class AsyncImages:
    """The calls about images, as `client.images`."""

    def __init__(self, http: AsyncHttp) -> None:
        self._http = http

    async def list(self) -> builtins.list[ImageSummary]:
        """The images that the runtime has, by their first name."""
        return await self._http.call(list_of(ImageSummary.from_json), "GET", "/v1/images")

    async def inspect(self, image: str) -> ImageInfo:
        """Describes an image. Raises `ImageNotFoundError` if the runtime does not have it."""
        return await self._http.call(ImageInfo.from_json, "GET", "/v1/image", {"name": image})

    async def remove(self, image: str) -> None:
        """Removes an image's name, and with its last name the image."""
        await self._http.do("DELETE", "/v1/image", {"name": image})

    async def load(self, archive: Source) -> builtins.list[str]:
        """Loads a `docker save` or OCI archive, as bytes or a binary file, and gives the names."""
        check_archive(archive)
        content = chunks(archive)
        return await self._http.call(list_of(str), "POST", "/v1/images/load", content=content)

    async def pull(
        self,
        image: str,
        *,
        credentials: Credentials | None = None,
        on_progress: Callable[[PullProgress], object] | None = None,
    ) -> ImageInfo:
        """Pulls an image. The default login is the server's for that registry."""
        http, path = self._http, "/v1/images/pull"
        body = given({"image": image, "credentials": credentials})
        if on_progress is None:
            return await http.call(ImageInfo.from_json, "POST", path, body=body)
        async with (
            http.open("POST", path, {"progress": True}, body=body, silence=SILENCE) as reply,
            aclosing(http.events(reply, _pull_event)) as events,
        ):
            async for event in events:
                if isinstance(event, SandboxError):
                    raise event
                if isinstance(event, ImageInfo):
                    return event
                on_progress(event)
        raise UnreachableError(f"the pull of {image} was cut off", outcome_unknown=True)


def _pull_event(body: dict[str, Any]) -> PullProgress | ImageInfo | SandboxError | None:
    match body.get("event"):
        case "progress":
            return PullProgress(body["layer"], body["done"], body.get("total"))
        case "pulled":
            return ImageInfo.from_json(body["image"])
        case "error":
            return error_from_json(body["error"])
    return None
