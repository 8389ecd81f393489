"""A reply that is being parsed: its text so far, and the parts that a family's parser has found in it."""

import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from tilewave.chat import schemas
from tilewave.chat.parts import CallArguments, CallBegun, CallEnded, Part, Reasoning, Text
from tilewave.chat.reader import MalformedError, Reader, Reading, T

_STREAMED_FROM = 64  # characters of arguments. A shorter call comes whole, or not at all.

IsHeld = Callable[[str, int], bool]  # of a tool's name, and the place in the reply where its arguments begin


def always_held(name: str, place: int) -> bool:
    return True


class Tool(NamedTuple):
    name: str
    description: str
    parameters: dict[str, Any]  # a JSON schema
    strict: bool = False


class Reply(Reader):
    """Whitespace beside a mark is dropped.

    A strict tool's call is taken only if `is_held` says that decoding has held it to its schema.
    """

    def __init__(self, tools: Mapping[str, Tool], streams: bool, is_held: IsHeld) -> None:
        super().__init__()
        self.tools = tools
        self.streams = streams  # whether a call's arguments may be given before it has ended
        self.parts: list[Part] = []
        self.name: str | None = None  # of the call that is being read
        self.calls = 0
        self.last_call_end = 0
        self._is_held = is_held
        self._begun_at = 0
        self._arguments = ""
        self._given = 0  # characters of those
        self._space = ""  # held back, in case a mark follows
        self._after_mark = False

    def look_ahead(self, read: Callable[["Reply"], Reading[T]]) -> Reading[T]:
        """Run a parser on from here, and keep nothing of what it finds."""
        copy = Reply(self.tools, False, always_held)
        copy.at, reading = self.at, read(copy)
        while True:
            copy.text, copy.is_over, copy.is_cut = self.text, self.is_over, self.is_cut
            try:
                next(reading)
            except StopIteration as done:
                return done.value
            yield

    def read_header(self, starts: Sequence[str], end: str) -> Reading[str]:
        """That of the next message, in a reply of several. It is empty unless one of the `starts` comes next."""
        pieces: list[str] = []
        if (yield from self.peek(*starts)):
            yield from self.until([end], pieces.append)
            self.mark()
        return "".join(pieces)

    def mark(self) -> None:
        self._space, self._after_mark = "", True

    def answer(self, text: str) -> None:
        self._add(Text, text)

    def reason(self, text: str) -> None:
        self._add(Reasoning, text)

    def finish(self) -> None:
        if self._space:
            self.parts.append(Text(self._space))

    def begin_call(self, name: str) -> None:
        self.name, self._arguments, self._given, self._begun_at = name, "", 0, self.at

    def write(self, text: str) -> None:
        """Add to the call's arguments, which are JSON, and which `end_call` closes."""
        self._arguments += text
        tool = self.tools.get(self.name or "")
        if self.streams and len(self._arguments) >= _STREAMED_FROM and (self._given or self._may_stream(tool)):
            self._give()

    def end_call(self) -> None:
        self._arguments += "}"
        tool = self.tools.get(self.name or "")
        try:
            json.loads(self._arguments, parse_int=str, parse_constant=schemas.refuse_constant)
        except (ValueError, RecursionError):
            raise MalformedError from None
        if tool and tool.strict:
            if not self._is_held(tool.name, self._begun_at):
                raise MalformedError
            self._arguments = schemas.without_repeats(self._arguments, tool.parameters)
        self._give()
        self.parts.append(CallEnded(is_complete=True))
        self.name, self._given, self.last_call_end = None, 0, self.at
        self.calls += 1

    def abandon_call(self) -> None:
        if self._given:
            self.parts.append(CallEnded(is_complete=False))
        self.name, self._given = None, 0

    def _may_stream(self, tool: Tool | None) -> bool:
        if tool is None or not tool.strict:
            return True
        return self._is_held(tool.name, self._begun_at) and not schemas.has_sets(tool.parameters)

    def _give(self) -> None:
        if not self._given:
            assert self.name
            self.mark()
            self.parts.append(CallBegun(self.name))
        if new := self._arguments[self._given :]:
            self.parts.append(CallArguments(new))
        self._given = len(self._arguments)

    def _add(self, kind: type[Text] | type[Reasoning], new: str) -> None:
        text = self._space + (new.lstrip() if self._after_mark else new)
        shown = text.rstrip()
        self._space = text[len(shown) :]
        if shown:
            self._after_mark = False
            self.parts.append(kind(shown))
