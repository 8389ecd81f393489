"""GLM-4.5 and later: <tool_call>NAME<arg_key>KEY</arg_key><arg_value>VALUE</arg_value></tool_call>."""

import re
from collections.abc import Sequence

from tilewave.chat.families import tagged_calls
from tilewave.chat.families.family import Call, Family, StrictCall, Tags
from tilewave.chat.reader import MalformedError, Reading
from tilewave.chat.reply import Reply


def _read_key(reply: Reply) -> Reading[tuple[str, None]]:
    key, _ = yield from reply.read_name("</arg_key>")
    yield from reply.expect("<arg_value>")
    return key, None


_SYNTAX = tagged_calls.Syntax("<arg_key>", _read_key, ("</arg_value>",), "</tool_call>", after_call=("<tool_call>",))
_TAGS = Tags(*("<arg_key>{}</arg_key><arg_value>", "</arg_value>") * 2)


class Glm(Family):
    name, sign = "GLM", "<arg_key>"
    openings = ("<tool_call>",)
    other_marks = ("</tool_call>", "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>")

    def read_calls(self, reply: Reply, opening: str) -> Reading[None]:
        yield from reply.skip_space()
        name, ending = yield from reply.read_name("<", "{", "\n")
        reply.at -= len(ending)
        if " " in name and name not in reply.tools:
            raise MalformedError
        reply.begin_call(name)
        yield from tagged_calls.read_arguments(reply, _SYNTAX)
        reply.end_call()

    def write(self, calls: Sequence[Call]) -> str:
        return "".join(f"<tool_call>{call['name']}{tagged_calls.written(call, _TAGS)}</tool_call>" for call in calls)

    def strict_calls(self, name: str, is_prefix: bool) -> list[StrictCall]:
        whole_name = r"(?=[<\s])" if is_prefix else ""
        return [StrictCall(rf"<tool_call>\s*{re.escape(name)}{whole_name}", "", "</tool_call>", _TAGS)]
