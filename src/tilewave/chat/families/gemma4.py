"""Gemma 4: <|tool_call>call:NAME{KEY:<|"|>TEXT<|"|>,KEY:1}<tool_call|>, like JSON with bare keys and no escapes."""

import re
from collections.abc import Sequence

from tilewave.chat.families import json_calls, tagged_calls
from tilewave.chat.families.family import Call, Family, StrictCall, Tags
from tilewave.chat.families.json_calls import dumps
from tilewave.chat.reader import MalformedError, Reading
from tilewave.chat.reply import Reply
from tilewave.chat.schemas import PYTHON_WORDS

_QUOTE = '<|"|>'
_MOST_DEPTH = 64
_TAGS = Tags("{}:", "", "{}:" + _QUOTE, _QUOTE, separator=",", is_sorted=True)


class Gemma4(Family):
    name, sign = "Gemma 4", "<|tool_call>"
    think_start, think_end = "<|channel>thought", "<channel|>"
    openings = ("<|tool_call>",)
    other_marks = ("<|channel>", "<tool_call|>", _QUOTE)
    stray_marks = ("<channel|>",)

    def read_calls(self, reply: Reply, opening: str) -> Reading[None]:
        yield from reply.expect("call:")
        reply.begin_call((yield from reply.read_name("{"))[0])
        reply.write("{")
        yield from _read_members(reply, "}", 1)
        yield from json_calls.end_at(reply, "<tool_call|>")

    def write(self, calls: Sequence[Call]) -> str:
        return "".join(
            f"<|tool_call>call:{call['name']}{{{tagged_calls.written(call, _TAGS)}}}<tool_call|>" for call in calls
        )

    def strict_calls(self, name: str, is_prefix: bool) -> list[StrictCall]:
        whole_name = r"(?=\{)" if is_prefix else ""
        return [StrictCall(re.escape(f"<|tool_call>call:{name}") + whole_name, tags=_TAGS, around_tags=("{", "}"))]


def _read_members(reply: Reply, closing: str, depth: int) -> Reading[None]:
    """Of an object or an array, from just after its opening. The closing is taken, and not written."""
    if depth > _MOST_DEPTH:
        raise MalformedError
    if (yield from reply.peek(closing)):
        yield from reply.expect(closing)
        return
    while True:
        if closing == "}":
            if (yield from reply.peek(_QUOTE, '"')):
                yield from _read_value(reply, depth)
                yield from reply.expect(":")
            else:
                yield from reply.skip_space()
                reply.write(dumps((yield from reply.read_name(":"))[0]))
            reply.write(": ")
        yield from _read_value(reply, depth)
        if (yield from reply.expect(",", closing)) == closing:
            return
        reply.write(", ")


def _read_value(reply: Reply, depth: int) -> Reading[None]:
    yield from reply.skip_space()
    opening = yield from reply.take(_QUOTE, '"', "{", "[")
    if opening in ("{", "["):
        closing = "}" if opening == "{" else "]"
        reply.write(opening)
        yield from _read_members(reply, closing, depth + 1)
        reply.write(closing)
    elif opening:
        reply.write('"')
        yield from _read_text(reply) if opening == _QUOTE else json_calls.pass_string(reply, reply.write)
    else:
        word, ending = yield from reply.read_name(",", "}", "]")
        reply.at -= len(ending)
        reply.write(PYTHON_WORDS.get(word, word))


def _read_text(reply: Reply) -> Reading[None]:
    """A quote ends it only where the syntax goes on."""
    while (yield from reply.until([_QUOTE], lambda text: reply.write(dumps(text)[1:-1]))):
        if (yield from reply.peek(",", "}", "]", ":")):
            reply.write('"')
            return
        reply.write(dumps(_QUOTE)[1:-1])
    raise MalformedError
