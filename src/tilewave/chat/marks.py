"""Keeps a template's marks as text where a user, a tool or a tool's description spells them.

A noncharacter goes inside each, so that the tokenizer does not find the mark. It drops that character afterwards.
"""

import re
from collections.abc import Collection, Mapping
from typing import Any

from tilewave.chat.messages import Turn
from tilewave.errors import InvalidValueError

_TRUSTED_ROLES = ("system", "developer", "assistant")
_NONCHARACTERS = [chr(code) for code in range(0xFDD0, 0xFDF0)]  # Unicode keeps these for a program's internal use


def unused_character(text: str) -> str:
    for character in _NONCHARACTERS:
        if character not in text:
            return character
    raise InvalidValueError("prompt holds all the noncharacters from U+FDD0 to U+FDEF; one must stay free")


class Marks:
    def __init__(self, marks: Collection[str]) -> None:
        self._marks = frozenset(mark for mark in marks if len(mark) > 1)
        # A vocabulary may have thousands, but few ways of beginning one.
        self._lengths = sorted({len(mark) for mark in self._marks})
        beginnings = sorted({mark[:2] for mark in self._marks})
        self._beginning = re.compile(f"(?=(?:{'|'.join(map(re.escape, beginnings)) or '(?!)'})).", re.DOTALL)

    def broken_in(self, value: Any, character: str) -> Any:
        """In every string of a JSON value."""
        if isinstance(value, Mapping):
            return {self.broken_in(key, character): self.broken_in(member, character) for key, member in value.items()}
        if isinstance(value, list | tuple):
            return type(value)(self.broken_in(member, character) for member in value)
        if not isinstance(value, str):
            return value

        def broken(first: re.Match[str]) -> str:
            start = first.start()
            is_mark = any(value[start : start + length] in self._marks for length in self._lengths)
            return first[0] + character if is_mark else first[0]

        return self._beginning.sub(broken, value)

    def broken_in_turn(self, turn: Turn, character: str) -> Turn:
        """An assistant's calls are not trusted either, since their arguments often repeat what a tool has said."""
        if turn["role"] not in _TRUSTED_ROLES:
            return self.broken_in(turn, character)
        return turn | {key: self.broken_in(turn[key], character) for key in ("tool_calls", "name") if key in turn}
