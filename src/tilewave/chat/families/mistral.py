"""Mistral: [TOOL_CALLS]NAME[ARGS]{...} for each call, or in older models [TOOL_CALLS] and a JSON list."""

import re
from collections.abc import Sequence

from tilewave.chat.families import json_calls
from tilewave.chat.families.family import Call, Family, StrictCall
from tilewave.chat.reader import MalformedError, Reading
from tilewave.chat.reply import Reply


class Mistral(Family):
    name, sign = "Mistral", "[TOOL_CALLS]"
    think_start, think_end = "[THINK]", "[/THINK]"
    openings = ("[TOOL_CALLS]",)
    other_marks = ("[ARGS]", "[CALL_ID]")

    def read_calls(self, reply: Reply, opening: str) -> Reading[None]:
        if (yield from reply.peek("[")):
            yield from reply.expect("[")
            return (yield from json_calls.read_list(reply))
        name, ending = yield from reply.read_name("[ARGS]", "[CALL_ID]")
        if ending == "[CALL_ID]":
            yield from reply.read_name("[ARGS]")
        reply.begin_call(name)
        yield from json_calls.read_arguments(reply)
        if (yield from reply.peek("}", ",")):  # so its braces do not match
            raise MalformedError
        reply.end_call()

    def write(self, calls: Sequence[Call]) -> str:
        return "".join(f"[TOOL_CALLS]{call['name']}[ARGS]{json_calls.dumps(call['arguments'])}" for call in calls)

    def strict_calls(self, name: str, is_prefix: bool) -> list[StrictCall]:
        trigger = rf"\[TOOL_CALLS\]{re.escape(name)}(?:\[CALL_ID\]\w+)?\[ARGS\]"
        listed = json_calls.strict_named(name)
        return [StrictCall(trigger), listed._replace(after="")]  # an id may follow the arguments
