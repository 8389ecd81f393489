"""Calls whose arguments stand between tags, with no quotes and no escapes. The tool's schema gives their types."""

from collections.abc import Callable
from typing import NamedTuple

from tilewave.chat import schemas
from tilewave.chat.families import json_calls
from tilewave.chat.families.family import Call, Tags
from tilewave.chat.families.json_calls import dumps
from tilewave.chat.reader import MalformedError, Reading
from tilewave.chat.reply import Reply


class Syntax(NamedTuple):
    key_opening: str
    read_key: Callable[[Reply], Reading[tuple[str, bool | None]]]  # also whether it is a string, if the tag says
    value_closings: tuple[str, ...]
    call_closing: str
    after_call: tuple[str, ...]  # what may follow that: other closings, and the openings of calls
    group_closing: str = ""  # which is skipped on the way there


def read_arguments(reply: Reply, syntax: Syntax) -> Reading[None]:
    """Up to and including the call's closing tag. The call is left for `end_call`."""
    if (yield from reply.peek("{")):
        yield from json_calls.read_arguments(reply)
        yield from reply.expect(syntax.call_closing)
        return
    reply.write("{")
    keys: list[str] = []
    while (yield from reply.expect(syntax.key_opening, syntax.call_closing)) == syntax.key_opening:
        key, is_string = yield from syntax.read_key(reply)
        if key in keys:
            raise MalformedError
        reply.write(f"{', ' if keys else ''}{dumps(key)}: ")
        keys.append(key)
        yield from _read_argument(reply, syntax, keys, is_string)


def _read_argument(reply: Reply, syntax: Syntax, keys: list[str], is_string: bool | None) -> Reading[None]:
    tool = reply.tools.get(reply.name or "")
    choices = schemas.property_alternatives(tool.parameters, keys[-1]) if tool else []
    is_json = bool(tool and tool.strict and not schemas.is_free_text(choices) and not schemas.words(choices))
    if is_string is None:
        is_string = not is_json and schemas.types(choices) == {"string"}
    else:
        is_json = not is_string
    pieces: list[str] = []

    def add(text: str) -> None:
        pieces.append(text)
        if is_string:
            reply.write(dumps(text)[1:-1])

    reply.write('"' if is_string else "")
    yield from _read_value(reply, syntax, add)
    text = "".join(pieces)
    # A tag that opens another of the tool's parameters means that this one was never closed.
    properties = tool.parameters.get("properties") if tool else None
    others = [key for key in properties if key not in keys] if isinstance(properties, dict) else []
    is_unclosed = text.count(syntax.key_opening) > text.count(syntax.value_closings[-1])
    if is_unclosed and any(f"{syntax.key_opening}{key}" in text for key in others):
        raise MalformedError
    reply.write('"' if is_string else text if is_json else schemas.typed(text, choices))


def _read_value(reply: Reply, syntax: Syntax, add: Callable[[str], None]) -> Reading[None]:
    """A closing tag ends the value only if the rest of a call follows it. Otherwise it is part of the value.

    One is doubtful if it closes a tag within the value, or if ordinary text follows the call. Then the value goes on,
    and if no surer end comes before the reply's, the first doubtful one was it.
    """
    depth, doubtful, given = 0, None, reply.at

    def give(text: str) -> None:
        nonlocal given
        if doubtful is None:
            add(text)
            given += len(text)

    while tag := (yield from reply.until([syntax.key_opening, *syntax.value_closings], give)):
        end = reply.at
        if tag == syntax.key_opening:
            depth += 1
        else:
            is_sure = yield from _what_follows(reply, syntax)
            reply.at = end
            if is_sure and not depth:
                add(reply.text[given : end - len(tag)])
                return
            if is_sure is not None and doubtful is None:
                doubtful = end
            depth = max(depth - 1, 0)
        give(tag)
    if doubtful is None or reply.is_cut:
        raise MalformedError
    reply.at = doubtful


def _what_follows(reply: Reply, syntax: Syntax) -> Reading[bool | None]:
    """True for another argument, or the call's end and then no text. False for its end and text. Else None."""
    yield from reply.skip_space()
    if (tag := (yield from reply.take(syntax.key_opening, syntax.call_closing))) != syntax.call_closing:
        return True if tag else None
    if syntax.group_closing and (yield from reply.peek(syntax.group_closing)):
        yield from reply.expect(syntax.group_closing)
    return (yield from reply.has_ended()) or bool((yield from reply.peek(*syntax.after_call)))


def written(call: Call, tags: Tags) -> str:
    def argument(key: str, value: object) -> str:
        if isinstance(value, str):
            return f"{tags.text_opening.replace('{}', key)}{value}{tags.text_closing}"
        return f"{tags.opening.replace('{}', key)}{dumps(value)}{tags.closing}"

    return tags.separator.join(argument(key, value) for key, value in call["arguments"].items())
