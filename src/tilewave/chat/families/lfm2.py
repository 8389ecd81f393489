"""LFM2: <|tool_call_start|>[NAME(KEY=VALUE, ...), ...]<|tool_call_end|>. Values are Python's literals, or JSON's."""

import ast
import re
import warnings
from collections.abc import Sequence

from tilewave.chat.families import json_calls
from tilewave.chat.families.family import Call, Family, StrictCall
from tilewave.chat.families.json_calls import dumps
from tilewave.chat.reader import MalformedError, Reading
from tilewave.chat.reply import Reply

_START, _END = "<|tool_call_start|>", "<|tool_call_end|>"
_CONSTANTS = {"True": "true", "False": "false", "None": "null"}


class Lfm2(Family):
    name = "LFM2"
    openings = (_START,)
    other_marks = (_END,)

    def fits(self, chat_template: str) -> bool:
        return _START in chat_template or "List of tools: " in chat_template  # not every template writes calls

    def read_calls(self, reply: Reply, opening: str) -> Reading[None]:
        yield from reply.expect("[")
        ending = ","
        while ending == ",":
            yield from reply.skip_space()
            reply.begin_call((yield from reply.read_name("("))[0])
            yield from _read_arguments(reply)
            ending = yield from reply.expect(",", "]")
            reply.end_call()
        if (yield from reply.peek(_END)):
            yield from reply.expect(_END)

    def write(self, calls: Sequence[Call]) -> str:
        def one(call: Call) -> str:
            return f"{call['name']}({', '.join(f'{key}={dumps(value)}' for key, value in call['arguments'].items())})"

        return f"{_START}[{', '.join(map(one, calls))}]{_END}"

    def strict_calls(self, name: str, is_prefix: bool) -> list[StrictCall]:
        """Python lets the arguments come as one object, which decoding can hold to the schema."""
        return [StrictCall(rf"(?:{re.escape(_START)}\[|\),)\s*{re.escape(name)}\(", "**", ")")]


def _read_arguments(reply: Reply) -> Reading[None]:
    """From just after the parenthesis, up to and including the closing one."""
    if (yield from reply.take("**")):
        yield from json_calls.read_arguments(reply)
        yield from reply.expect(")")
        return
    reply.write("{")
    keys: list[str] = []
    ending = ","
    while ending == "," and not (yield from reply.peek(")")):
        yield from reply.skip_space()
        key, _ = yield from reply.read_name("=")
        if key in keys:
            raise MalformedError
        reply.write(f"{', ' if keys else ''}{dumps(key)}: ")
        keys.append(key)
        ending = yield from _read_value(reply)
    if ending == ",":
        yield from reply.expect(")")


def _read_value(reply: Reply) -> Reading[str]:
    """Write it as JSON, which `end_call` checks. Returns the comma or parenthesis that ends it."""
    depth = 0
    while found := (yield from reply.until([*"'\"[]{},)", *_CONSTANTS], reply.write)):
        if found in ",)" and not depth:
            return found
        depth += (found in "[{") - (found in "]}")
        reply.write((yield from _read_string(reply, found)) if found in "'\"" else _CONSTANTS.get(found, found))
    raise MalformedError


def _read_string(reply: Reply, quote: str) -> Reading[str]:
    """As JSON. A real line break in it can only mean itself."""
    pieces = [quote]
    while (found := (yield from reply.until(["\\\\", f"\\{quote}", quote], pieces.append))) not in (quote, None):
        pieces.append(found or "")
    literal = "".join([*pieces, found or ""]).replace("\n", "\\n").replace("\r", "\\r")
    try:
        with warnings.catch_warnings(action="ignore"):  # of an unknown escape, which keeps its backslash
            return dumps(ast.literal_eval(literal).encode("utf-16", "surrogatepass").decode("utf-16"))
    except (SyntaxError, ValueError):
        raise MalformedError from None
