"""Qwen2.5, Qwen3, Hermes and Granite 4: <tool_call>{"name": ..., "arguments": ...}</tool_call>."""

from collections.abc import Sequence

from tilewave.chat.families import json_calls
from tilewave.chat.families.family import Call, Family, StrictCall
from tilewave.chat.reader import Reading
from tilewave.chat.reply import Reply


class Qwen(Family):
    name, sign = "Qwen", "<tool_call>"
    openings = ("<tool_call>",)
    first_openings = ("{",)
    other_marks = ("</tool_call>",)

    def fits(self, chat_template: str) -> bool:
        return super().fits(chat_template) and '"arguments' in chat_template

    def read_calls(self, reply: Reply, opening: str) -> Reading[None]:
        if opening != "{":
            yield from reply.expect("{")
        yield from json_calls.read_named(reply, is_bare=opening == "{")
        yield from json_calls.end_at(reply, "</tool_call>")

    def write(self, calls: Sequence[Call]) -> str:
        return "".join(f"<tool_call>{call}</tool_call>" for call in json_calls.named(calls))

    def strict_calls(self, name: str, is_prefix: bool) -> list[StrictCall]:
        return [json_calls.strict_named(name)]
