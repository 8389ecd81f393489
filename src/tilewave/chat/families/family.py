"""What a family's file supplies, and the course of a reply that most families share: reasoning, an answer, calls."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from tilewave.chat.reader import MalformedError, Reading
from tilewave.chat.reply import Reply

Call = Mapping[str, Any]  # a name and its arguments


class Tags(NamedTuple):
    """How a family writes each argument, where that is not JSON. `{}` in an opening stands for the parameter's name."""

    opening: str
    closing: str
    text_opening: str  # for a string that stands with no quotes
    text_closing: str
    separator: str = ""
    is_sorted: bool = False


class StrictCall(NamedTuple):
    """How decoding holds a call to its tool's schema."""

    trigger: str  # a pattern for the text up to the tool's name
    before: str = ""  # from there to the arguments
    after: str = ""
    tags: Tags | None = None
    around_tags: tuple[str, str] = ("", "")  # in place of JSON's braces


class Family(ABC):
    name: str
    sign: str  # that its templates hold
    think_start, think_end = "<think>", "</think>"
    openings: tuple[str, ...]  # of calls
    bare_openings: tuple[str, ...] = ()  # which begin a call only if a known tool's name follows,
    first_openings: tuple[str, ...] = ()  # and these only at the start of an answer
    other_marks: tuple[str, ...] = ()
    stray_marks: tuple[str, ...] = ()  # that are dropped from an answer
    answer_opening = ""  # what must come before an answer, where a reply does not begin with one

    def fits(self, chat_template: str) -> bool:
        return self.sign in chat_template

    @property
    def marks(self) -> tuple[str, ...]:
        """Control tokens among these stay in the text that is parsed."""
        return (self.think_start, self.think_end, *self.openings, *self.other_marks)

    @property
    def end_of_thinking(self) -> str:
        """What is written for a model whose thinking has used up its budget."""
        return f"\n{self.think_end}"

    def call_starts(self, names: Collection[str]) -> Sequence[str]:
        """How a reply that is no answer may begin."""
        return self.openings

    @abstractmethod
    def read_calls(self, reply: Reply, opening: str) -> Reading[None]:
        """From just after an opening. It raises `MalformedError` if what follows is no whole call."""

    @abstractmethod
    def write(self, calls: Sequence[Call]) -> str:
        """For a template that cannot."""

    @abstractmethod
    def strict_calls(self, name: str, is_prefix: bool) -> list[StrictCall]:
        """One for each way of calling the tool with that name. With `is_prefix`, another tool's name begins with it."""

    def read_reply(self, reply: Reply, start: str) -> Reading[None]:
        if start == "turn" and (yield from reply.peek(self.think_start)):
            yield from reply.expect(self.think_start)
            start = "reasoning"
        if start == "reasoning":
            reply.mark()
            yield from self._read_reasoning(reply)
            reply.mark()
        openings = [*self.openings, *self.bare_openings] if reply.tools else []
        if reply.tools and start != "answer" and (opening := (yield from reply.peek(*self.first_openings))):
            yield from reply.until([opening], reply.answer)
            openings = openings if (yield from self.try_calls(reply, opening)) else []
        while opening := (yield from reply.until([*openings, *self.stray_marks], reply.answer)):
            if opening in openings and not (yield from self.try_calls(reply, opening)):
                openings = []

    def try_calls(self, reply: Reply, opening: str) -> Reading[bool]:
        """Read calls, or give their text as the answer. Returns whether to look for more.

        After a call that broke off, the text may still lie within one of its values, and a call there is only quoted.
        """
        start, body = reply.at - len(opening), reply.at
        try:
            yield from self.read_calls(reply, opening)
        except MalformedError:
            was_named = reply.name is not None
            reply.abandon_call()
            reply.at = max(body, reply.last_call_end)
            reply.answer(reply.text[max(start, reply.last_call_end) : reply.at])
            return not was_named
        return True

    def _read_reasoning(self, reply: Reply) -> Reading[None]:
        """Models call tools without closing their thinking. But a call that more thinking follows was only a draft."""
        openings = list(self.openings) if reply.tools else []
        while (opening := (yield from reply.until([self.think_end, *openings], reply.reason))) in openings:
            assert opening
            if (yield from reply.look_ahead(partial(self._only_calls_follow, opening))):
                reply.at -= len(opening)
                return
            reply.reason(opening)

    def _only_calls_follow(self, opening: str | None, reply: Reply) -> Reading[bool]:
        try:
            while opening:
                yield from self.read_calls(reply, opening)
                yield from reply.skip_space()
                opening = yield from reply.take(*self.openings)
        except MalformedError:
            return False
        return (yield from reply.has_ended())
