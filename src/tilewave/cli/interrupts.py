"""Ctrl-C while there is nothing to save."""

import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager

INTERRUPTED = 130  # the exit status, as a shell gives it
_SHOW_CURSOR = b"\x1b[?25h\n"  # which a progress bar has hidden


def end_at_once(*_: object) -> None:
    """An exception could be caught or reworded by an import, and would wait for other threads' downloads and builds."""
    if sys.stderr.isatty():
        os.write(sys.stderr.fileno(), _SHOW_CURSOR)
    os._exit(INTERRUPTED)


@contextmanager
def ending_at_once() -> Iterator[None]:
    """Unless the process was started with Ctrl-C ignored."""
    if (before := signal.getsignal(signal.SIGINT)) is signal.default_int_handler:
        signal.signal(signal.SIGINT, end_at_once)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, before)
