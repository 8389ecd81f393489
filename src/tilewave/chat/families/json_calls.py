"""Calls whose arguments are JSON. They are passed on as the model wrote them, so numbers keep their digits."""

import json
import re
from collections.abc import Callable, Sequence

from tilewave.chat.families.family import Call, StrictCall
from tilewave.chat.reader import MalformedError, Reader, Reading
from tilewave.chat.reply import Reply

_ARGUMENT_KEYS = ("arguments", "parameters")
_IDLE_KEYS = ("id", "type")
_CONTROL_CHARACTER = re.compile(r"[\x00-\x1f]")


def read_string(reader: Reader) -> Reading[str]:
    pieces = [(yield from reader.expect('"'))]
    yield from pass_string(reader, pieces.append)
    try:
        return json.loads("".join(pieces))
    except ValueError:
        raise MalformedError from None


def pass_string(reader: Reader, sink: Callable[[str], object]) -> Reading[None]:
    """From just after its opening quote. Models write real newlines in strings, which can only mean themselves."""

    def escaped(text: str) -> None:
        sink(_CONTROL_CHARACTER.sub(lambda found: json.dumps(found[0])[1:-1], text))

    while (found := (yield from reader.until(["\\\\", '\\"', '"'], escaped))) is not None:
        sink(found)
        if found == '"':
            return
    raise MalformedError


def read_arguments(reply: Reply) -> Reading[None]:
    """Write an object, all but its closing brace. Some models put it inside a string."""
    if (yield from reply.peek('"')):
        text = (yield from read_string(reply)).strip()
        if not text.startswith("{") or not text.endswith("}"):
            raise MalformedError
        reply.write(text[:-1])
        return
    reply.write((yield from reply.expect("{")))
    depth = 1
    while (found := (yield from reply.until(["{", "}", '"', "<"], reply.write))) not in (None, "<"):
        depth += (found == "{") - (found == "}")
        if not depth:
            return
        reply.write(str(found))
        if found == '"':
            yield from pass_string(reply, reply.write)
    raise MalformedError


def read_named(reply: Reply, *, is_bare: bool = False) -> Reading[None]:
    """The members of {"name": ..., "arguments": ...}, from just after its brace. The call is left for `end_call`.

    With no mark before it, it may be an answer in JSON. So it must then name a known tool, and have arguments.
    """
    arguments_at, streams, seen = None, reply.streams, set()
    while True:
        key = yield from read_string(reply)
        yield from reply.expect(":")
        kind = "arguments" if key in _ARGUMENT_KEYS else key
        if kind in seen or kind not in ("name", "arguments", *_IDLE_KEYS):
            raise MalformedError
        seen.add(kind)
        if kind == "arguments" and reply.name is None:  # they are read again once the name is known
            arguments_at, reply.streams = reply.at, False
            try:
                yield from read_arguments(reply)
            finally:
                reply.streams = streams
        elif kind == "arguments":
            yield from read_arguments(reply)
        elif (text := (yield from read_string(reply))) and kind == "name":
            if is_bare and text not in reply.tools:
                raise MalformedError
            reply.begin_call(text)
        if (yield from reply.expect(",", "}")) == "}":
            break
    if reply.name is None or (is_bare and "arguments" not in seen):
        raise MalformedError
    if arguments_at is not None:
        end, reply.at = reply.at, arguments_at
        yield from read_arguments(reply)
        reply.at = end
    elif "arguments" not in seen:
        reply.write("{")


def read_list(reply: Reply, *, is_bare: bool = False) -> Reading[None]:
    """Named calls, from just after the bracket."""
    while True:
        yield from reply.expect("{")
        yield from read_named(reply, is_bare=is_bare)
        is_last = (yield from reply.expect(",", "]")) == "]"
        reply.end_call()
        if is_last:
            return


def end_at(reply: Reply, closing: str) -> Reading[None]:
    """End the call at its closing mark, which a model may leave out if it ends its reply there."""
    if not (yield from reply.has_ended()):
        yield from reply.expect(closing)
    reply.end_call()


def strict_named(name: str, key: str = "arguments") -> StrictCall:
    return StrictCall(
        rf'\{{\s*(?:"type"\s*:\s*"function"\s*,\s*)?"name"\s*:\s*{re.escape(dumps(name))}', f', "{key}": ', "}"
    )


def named(calls: Sequence[Call], key: str = "arguments") -> list[str]:
    return [dumps({"name": call["name"], key: call["arguments"]}) for call in calls]


def dumps(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
