"""Parses reasoning and tool calls out of a reply, as it comes."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import chain
from typing import Any, Literal

from tilewave.chat import schemas
from tilewave.chat.families import json_calls
from tilewave.chat.families.family import Family
from tilewave.chat.parts import CallEnded, Part, Text
from tilewave.chat.reader import MalformedError, Reading
from tilewave.chat.reply import IsHeld, Reply, Tool, always_held

Start = Literal["turn", "reasoning", "answer"]


def start_after(family: Family, prompt_end: str) -> Start:
    return "reasoning" if prompt_end.rstrip().endswith(family.think_start) else "turn"


@dataclass(frozen=True)
class Expected:
    """What is known of a reply before it begins."""

    family: Family
    tools: Mapping[str, Tool] = field(default_factory=dict)  # that it may call
    start: Start = "turn"  # what the prompt's end has opened
    is_forced: bool = False  # its answer is the arguments of the only tool, or {the name of one of the tools: them}
    one_call: bool = False
    streams_calls: bool = False
    sets: Mapping[str, Any] | None = None  # the answer's schema, if arrays in it must have no repeats


class ReplyParser:
    """A call is exact, or it is no call: one that cannot be read, or is cut short, comes as text."""

    def __init__(self, expected: Expected, is_held: IsHeld = always_held) -> None:
        self._expected = expected
        self._reply = Reply(expected.tools, expected.streams_calls, always_held if expected.is_forced else is_held)
        self._reading = self._read()
        self.calls = 0
        self.has_abandoned_call = False  # some of whose arguments were given

    @property
    def is_done(self) -> bool:
        return self._expected.one_call and self.calls > 0

    def feed(self, text: str) -> list[Part]:
        self._reply.text += text
        return self._resume()

    def end(self, is_cut: bool) -> list[Part]:
        self._reply.is_over, self._reply.is_cut = True, is_cut
        return self._resume()

    def _resume(self) -> list[Part]:
        next(self._reading, None)
        parts, found = [], self._reply.parts
        for part in found:
            if self.is_done:
                break
            parts.append(part)
            if isinstance(part, CallEnded):
                self.calls += part.is_complete
                self.has_abandoned_call |= not part.is_complete
        found.clear()
        return parts

    def _read(self) -> Reading[None]:
        reply, expected = self._reply, self._expected
        if expected.is_forced:
            yield from self._read_forced()
        elif expected.sets is not None:
            yield from self._read_sets(expected.sets)
        else:
            yield from expected.family.read_reply(reply, expected.start)
        reply.finish()

    def _read_forced(self) -> Reading[None]:
        reply, names = self._reply, list(self._expected.tools)
        if self._expected.start == "reasoning":
            yield from reply.until([self._expected.family.think_end], reply.reason)
            reply.mark()
        start = reply.at
        try:
            if len(names) > 1:
                yield from reply.expect("{")
                names = [(yield from json_calls.read_string(reply))]
                yield from reply.expect(":")
            reply.begin_call(names[0])
            yield from json_calls.read_arguments(reply)
            reply.end_call()
        except MalformedError:
            reply.abandon_call()
            reply.at = start
            yield from reply.until([], reply.answer)

    def _read_sets(self, schema: Mapping[str, Any]) -> Reading[None]:
        """Decoding cannot keep an array's items apart, so the answer waits until any repeats can be taken out."""
        reply, pieces = self._reply, list[str]()
        for _ in chain(self._expected.family.read_reply(reply, self._expected.start), [None]):
            pieces += [part.text for part in reply.parts if isinstance(part, Text)]
            reply.parts[:] = [part for part in reply.parts if not isinstance(part, Text)]
            if not reply.is_over:
                yield
        reply.answer(schemas.without_repeats("".join(pieces), schema))
