"""The sync client. Only `channel` and `primitives` are not generated from `_async`."""
