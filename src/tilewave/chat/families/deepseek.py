"""DeepSeek's three forms: JSON in a code block for V3 and R1, plain JSON for V3.1, and tags from V3.2 on."""

import re
from collections.abc import Sequence

from tilewave.chat.families import json_calls
from tilewave.chat.families.family import Call, Family, StrictCall
from tilewave.chat.families.invoke_calls import Invoking
from tilewave.chat.reader import Reading
from tilewave.chat.reply import Reply

_BAR = "\uff5c"
_ALL_BEGIN, _ALL_END, _BEGIN, _END, _SEPARATOR = (
    f"<{_BAR}tool▁{name}{_BAR}>" for name in ("calls▁begin", "calls▁end", "call▁begin", "call▁end", "sep")
)
_DSML = f"{_BAR}DSML{_BAR}"


class DeepSeek(Family):
    name, sign = "DeepSeek", _ALL_BEGIN
    openings = (_ALL_BEGIN,)
    other_marks = (_ALL_END, _BEGIN, _END, _SEPARATOR)

    def read_calls(self, reply: Reply, opening: str) -> Reading[None]:
        while not (yield from reply.has_ended()) and (yield from reply.expect(_BEGIN, _ALL_END)) == _BEGIN:
            name, _ = yield from reply.read_name(_SEPARATOR)
            is_fenced = name == "function" and not (yield from reply.peek("{"))
            if is_fenced:
                name, _ = yield from reply.read_name("\n")
                yield from reply.expect("```json")
            reply.begin_call(name)
            yield from json_calls.read_arguments(reply)
            if is_fenced:
                yield from reply.expect("```")
            yield from json_calls.end_at(reply, _END)

    def write(self, calls: Sequence[Call]) -> str:
        bodies = (self._body(call["name"], json_calls.dumps(call["arguments"])) for call in calls)
        return _ALL_BEGIN + "".join(f"{_BEGIN}{body}{_END}" for body in bodies) + _ALL_END

    def strict_calls(self, name: str, is_prefix: bool) -> list[StrictCall]:
        fenced = StrictCall(re.escape(f"{_SEPARATOR}{name}\n"), "```json\n", "\n```")
        return [StrictCall(re.escape(f"{_BEGIN}{name}{_SEPARATOR}")), fenced]

    def _body(self, name: str, arguments: str) -> str:
        return f"{name}{_SEPARATOR}{arguments}"


class DeepSeekR1(DeepSeek):
    def fits(self, chat_template: str) -> bool:
        return super().fits(chat_template) and "```json" in chat_template

    def _body(self, name: str, arguments: str) -> str:
        return f"function{_SEPARATOR}{name}\n```json\n{arguments}\n```"


def _read_key(reply: Reply) -> Reading[tuple[str, bool]]:
    key, ending = yield from reply.read_name('" string="true">', '" string="false">')
    return key, "true" in ending


class DeepSeekDsml(Invoking):
    name, sign = "DeepSeek V3.2", "DSML"
    other_marks = (_DSML,)

    def __init__(self) -> None:
        groups = [f"{_DSML}function_calls", f"{_DSML}tool_calls"]
        super().__init__(groups, _DSML, _read_key, (' string="false"', ' string="true"'))
