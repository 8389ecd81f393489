"""Qwen3-Coder, Qwen3.5 and later: <tool_call><function=NAME><parameter=KEY>VALUE</parameter></function></tool_call>."""

import re
from collections.abc import Sequence

from tilewave.chat.families import json_calls, tagged_calls
from tilewave.chat.families.family import Call, Family, StrictCall, Tags
from tilewave.chat.reader import MalformedError, Reading
from tilewave.chat.reply import Reply


def _read_key(reply: Reply) -> Reading[tuple[str, None]]:
    key, _ = yield from reply.read_name(">")
    yield from reply.take("\n")
    return key, None


_SYNTAX = tagged_calls.Syntax(
    key_opening="<parameter=",
    read_key=_read_key,
    value_closings=("\n</parameter>", "</parameter>"),
    call_closing="</function>",
    group_closing="</tool_call>",
    after_call=("<tool_call>", "<function="),
)
_TAGS = Tags(*("<parameter={}>\n", "\n</parameter>\n") * 2)


class Qwen35(Family):
    name, sign = "Qwen3.5", "<parameter="
    openings = ("<tool_call>",)
    bare_openings = ("<function=",)
    other_marks = ("</tool_call>",)

    def fits(self, chat_template: str) -> bool:
        return super().fits(chat_template) and ":tool_call>" not in chat_template  # as in Seed's <seed:tool_call>

    def read_calls(self, reply: Reply, opening: str) -> Reading[None]:
        if opening == "<tool_call>" and (yield from reply.expect("<function=", "{")) == "{":  # as its elders wrote
            yield from json_calls.read_named(reply)
            return (yield from json_calls.end_at(reply, "</tool_call>"))
        name, _ = yield from reply.read_name(">")
        if opening != "<tool_call>" and name not in reply.tools:
            raise MalformedError
        reply.begin_call(name)
        yield from tagged_calls.read_arguments(reply, _SYNTAX)
        if (yield from reply.peek("</tool_call>")):
            yield from reply.expect("</tool_call>")
        reply.end_call()

    def write(self, calls: Sequence[Call]) -> str:
        functions = (f"<function={call['name']}>\n{tagged_calls.written(call, _TAGS)}</function>" for call in calls)
        return "\n".join(f"<tool_call>\n{function}\n</tool_call>" for function in functions)

    def strict_calls(self, name: str, is_prefix: bool) -> list[StrictCall]:
        return [StrictCall(re.escape(f"<function={name}>"), "\n", "</function>", _TAGS)]
