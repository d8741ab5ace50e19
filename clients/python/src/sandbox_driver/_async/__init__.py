"""The async client. `tools/generate.py` makes most of `_sync` from it."""
