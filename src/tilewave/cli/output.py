"""Printing that every command shares. Results go to standard output and the rest to standard error."""

import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import TypeVar

from tilewave.errors import InvalidValueError

T = TypeVar("T")

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def plain(text: str) -> str:
    """Text from a file or a model, with nothing in it that a terminal would obey."""
    return _CONTROL.sub(lambda match: f"\\x{ord(match[0]):02x}", text)


def pattern(flag: str, text: str) -> re.Pattern[str]:
    try:
        return re.compile(text)
    except re.error as error:
        raise InvalidValueError(f"{flag} is {text!r}, which is no regular expression: {error}") from None


def note(message: str) -> None:
    print(plain(message).replace("\n", " "), file=sys.stderr, flush=True)


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """A Markdown table that also lines up in a terminal."""
    lines = [[plain(str(cell)).replace("|", "\\|").replace("\n", " ") for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    return "\n".join("| " + " | ".join(map(str.ljust, line, widths)) + " |" for line in lines)


def tracked(items: Iterable[T], label: str, total: int) -> Iterator[T]:
    """Show progress through `items`: a bar on a terminal, and a line for each tenth in a log."""
    if sys.stderr.isatty():
        from rich.console import Console
        from rich.progress import track

        yield from track(items, label, total, console=Console(stderr=True), transient=True)
        return
    for done, item in enumerate(items, 1):
        yield item
        if 10 * done // total > 10 * (done - 1) // total:
            note(f"{label} {done}/{total}")
