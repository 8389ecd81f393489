"""Every private name of PyTorch, Triton and transformers that tilewave uses.

Where one is gone, the public route serves, or an error names the version that tilewave was not tested with.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from tilewave.errors import UnsupportedError


@contextmanager
def private_names(library: str, version: str, tested: str) -> Iterator[None]:
    """Guard a block that looks up private names which have no public equivalent."""
    try:
        yield
    except (AttributeError, ImportError) as error:
        raise UnsupportedError(
            f"{library} {version} is untested, and lacks a name that tilewave needs ({error}); use {library} {tested}"
        ) from error
