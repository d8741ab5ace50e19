"""From a task's sandbox config to the spec of one sample's sandbox."""

from __future__ import annotations

import os
import secrets

from .._spec import load_spec
from ..errors import InvalidInputError
from ..specs import Spec

LABEL = "inspect-ai.task"
"""Every sandbox of the provider's has this label."""


def read_config(config: object) -> Spec:
    """A config is a TOML spec file, or the name of an image."""
    if not isinstance(config, str) or not config:
        raise InvalidInputError(
            'give an image or a TOML spec, as in sandbox=("sandbox-driver", "python:3.13"), '
            "or put a sandbox.toml beside the task"
        )
    # No image's name is an absolute path, and Inspect makes one of each file that it finds.
    if config.lower().endswith(".toml") or os.path.isabs(config):
        return load_spec(config)
    # Most images' own command is a shell or an interpreter, which ends at once without input.
    return {"image": config, "entrypoint": ["tail", "-f", "/dev/null"]}


def sample_spec(task_name: str, config: object) -> Spec:
    """The config's spec, under a name of its own."""
    spec = read_config(config)
    spec["name"] = f"{str(spec.get('name', 'inspect'))[:50]}-{secrets.token_hex(6)}"
    spec["labels"] = {**spec.get("labels", {}), LABEL: task_name[:200]}
    return spec


def names_volumes(spec: Spec) -> bool:
    """Whether the spec mounts anything, which may be meant to outlive its sandbox."""
    return any(part.get("volumes") for part in [spec, *(spec.get("containers") or [])])
