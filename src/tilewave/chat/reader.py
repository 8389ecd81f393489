"""Reads a text that is still being written.

A parser is an ordinary recursive one, written as a generator. It yields whenever it must wait for more text.
"""

import re
from collections.abc import Callable, Generator, Sequence
from functools import lru_cache
from typing import TypeVar

T = TypeVar("T")
Reading = Generator[None, None, T]

_SPACE = re.compile(r"\s*")
_LONGEST_NAME = 256


class MalformedError(Exception):
    """What was taken for a tool call is none, or was cut short."""


class Reader:
    def __init__(self) -> None:
        self.text = ""
        self.at = 0  # which a parser may set back
        self.is_over = False
        self.is_cut = False  # whether a limit or a stop string has ended it, and not the model

    def take(self, *literals: str) -> Reading[str | None]:
        """The first of these that comes next."""
        for literal in literals:
            while not self.is_over and len(rest := self.text[self.at : self.at + len(literal)]) < len(literal):
                if not literal.startswith(rest):
                    break
                yield
            if self.text.startswith(literal, self.at):
                self.at += len(literal)
                return literal
        return None

    def peek(self, *literals: str) -> Reading[str | None]:
        """As `take` after any space, but it moves nowhere."""
        start = self.at
        yield from self.skip_space()
        found = yield from self.take(*literals)
        self.at = start
        return found

    def expect(self, *literals: str) -> Reading[str]:
        yield from self.skip_space()
        if (found := (yield from self.take(*literals))) is None:
            raise MalformedError
        return found

    def skip_space(self) -> Reading[None]:
        while (found := _SPACE.match(self.text, self.at)) and found.end() == len(self.text) and not self.is_over:
            yield
        self.at = found.end() if found else self.at

    def has_ended(self) -> Reading[bool]:
        """Whether the model has ended its reply here, but for space."""
        start = self.at
        yield from self.skip_space()
        has_ended, self.at = self.at == len(self.text) and not self.is_cut, start
        return has_ended

    def until(self, literals: Sequence[str], sink: Callable[[str], object]) -> Reading[str | None]:
        """Give `sink` the text up to the first of these, as it comes, and take that. None if the text ends first."""
        whole, partial, longest = _patterns(tuple(literals))
        while True:
            found = whole.search(self.text, self.at)
            begun = None if self.is_over else partial.search(self.text, max(self.at, len(self.text) - longest))
            end = min(match.start() if match else len(self.text) for match in (found, begun))
            if end > self.at:
                sink(self.text[self.at : end])
            self.at = end
            if found and found.start() == end and not (begun and begun.start() == end):
                self.at = found.end()
                return found[0]
            if self.is_over:
                return None
            yield

    def read_name(self, *endings: str) -> Reading[tuple[str, str]]:
        """A tool's or a parameter's name, and which of the endings follows it."""
        pieces: list[str] = []
        ending = yield from self.until([*endings, "\n"], pieces.append)
        name = "".join(pieces).strip()
        if ending not in endings or not 0 < len(name) <= _LONGEST_NAME:
            raise MalformedError
        return name, ending


@lru_cache(maxsize=256)
def _patterns(literals: tuple[str, ...]) -> tuple[re.Pattern[str], re.Pattern[str], int]:
    """For any of the literals, the longest first; for the start of one at the text's end; and the longest's length."""
    beginnings = {literal[:end] for literal in literals for end in range(1, len(literal))}
    whole, partial = (
        "|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)" for texts in (literals, beginnings)
    )
    return re.compile(whole), re.compile(rf"(?:{partial})\Z"), max(map(len, literals), default=0)
