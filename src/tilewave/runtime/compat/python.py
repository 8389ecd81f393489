"""CPython's private names."""

import os
from collections.abc import Callable


def environment_variable(name: str) -> Callable[[], str]:
    """A function for its value, or "". Every op asks, and os.environ takes 2 µs to find a name missing."""
    key, variables = os.environ.encodekey(name), os.environ._data  # type: ignore[attr-defined]
    return lambda: os.environ[name] if key in variables else ""
