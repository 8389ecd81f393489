"""Granite 3: <|tool_call|> and a JSON list of calls."""

from collections.abc import Sequence

from tilewave.chat.families import json_calls
from tilewave.chat.families.family import Call, Family, StrictCall
from tilewave.chat.reader import Reading
from tilewave.chat.reply import Reply


class Granite(Family):
    name, sign = "Granite", "<|tool_call|>"
    openings = ("<|tool_call|>", "<tool_call>")
    first_openings = ("[",)

    def read_calls(self, reply: Reply, opening: str) -> Reading[None]:
        if opening != "[":
            yield from reply.expect("[")
        yield from json_calls.read_list(reply, is_bare=opening == "[")

    def write(self, calls: Sequence[Call]) -> str:
        return f"<|tool_call|>[{', '.join(json_calls.named(calls))}]"

    def strict_calls(self, name: str, is_prefix: bool) -> list[StrictCall]:
        return [json_calls.strict_named(name)]
