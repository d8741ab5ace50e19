"""The sandbox provider `sandbox-driver` for Inspect AI, which finds it by its entry point."""

from .provider import SandboxDiedError, SandboxDriverEnvironment

__all__ = ["SandboxDiedError", "SandboxDriverEnvironment"]
