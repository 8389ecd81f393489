"""Nemotron Nano 2: <TOOLCALL> around a JSON list of calls. Nemotron 3 writes as Qwen3.5 does."""

from collections.abc import Sequence

from tilewave.chat.families import json_calls
from tilewave.chat.families.family import Call, Family, StrictCall
from tilewave.chat.reader import Reading
from tilewave.chat.reply import Reply


class Nemotron(Family):
    name, sign = "Nemotron", "<TOOLCALL>"
    openings = ("<TOOLCALL>",)
    other_marks = ("</TOOLCALL>",)

    def read_calls(self, reply: Reply, opening: str) -> Reading[None]:
        yield from reply.expect("[")
        yield from json_calls.read_list(reply)
        if (yield from reply.peek("</TOOLCALL>")):
            yield from reply.expect("</TOOLCALL>")

    def write(self, calls: Sequence[Call]) -> str:
        return f"<TOOLCALL>[{', '.join(json_calls.named(calls))}]</TOOLCALL>"

    def strict_calls(self, name: str, is_prefix: bool) -> list[StrictCall]:
        return [json_calls.strict_named(name)]
