"""gpt-oss: a reply is several messages, each with a header that names its channel, and a tool if it calls one."""

import re
from collections.abc import Sequence

from tilewave.chat.families import json_calls
from tilewave.chat.families.family import Call, Family, StrictCall
from tilewave.chat.reader import MalformedError, Reading
from tilewave.chat.reply import Reply

_HEADER_STARTS = ("<|start|>", "<|channel|>", "to=")
_RECIPIENT = re.compile(r"to=(?:functions\.)?([^\s<]+)")


class GptOss(Family):
    name, sign = "gpt-oss", "<|channel|>"
    think_start, think_end = "<|channel|>analysis<|message|>", "<|end|>"
    openings = ("to=",)
    other_marks = ("<|start|>", "<|channel|>", "<|constrain|>", "<|message|>")
    answer_opening = "<|channel|>final<|message|>"

    @property
    def end_of_thinking(self) -> str:
        return "<|end|><|start|>assistant"

    def read_reply(self, reply: Reply, start: str) -> Reading[None]:
        header = {"turn": None, "reasoning": "analysis", "answer": "final"}[start]
        while True:
            if header is None:
                header = yield from reply.read_header(_HEADER_STARTS, "<|message|>")
            if reply.tools and (recipient := _RECIPIENT.search(header)):
                reply.begin_call(recipient[1])
                if not (yield from self.try_calls(reply, "")):
                    yield from reply.until([], reply.answer)
            if not (yield from reply.until(["<|end|>"], reply.reason if "analysis" in header else reply.answer)):
                return
            reply.mark()
            header = None

    def read_calls(self, reply: Reply, opening: str) -> Reading[None]:
        yield from json_calls.read_arguments(reply)
        if not (yield from reply.has_ended()) and not (yield from reply.peek("<|end|>", "<|start|>")):
            raise MalformedError
        reply.end_call()

    def write(self, calls: Sequence[Call]) -> str:
        headers = (
            f"<|start|>assistant to=functions.{call['name']}<|channel|>commentary json<|message|>" for call in calls
        )
        return "".join(
            f"<|end|>{header}{json_calls.dumps(call['arguments'])}" for header, call in zip(headers, calls, strict=True)
        )

    def strict_calls(self, name: str, is_prefix: bool) -> list[StrictCall]:
        return [StrictCall(rf"(?s)to=(?:functions\.)?{re.escape(name)}(?=[\s<]).{{0,60}}?<\|message\|>")]
