"""Muse Glimmer: a reply is several messages, each to the model itself, to a tool or to the user. Calls are in tags."""

from collections.abc import Collection, Sequence

from tilewave.chat.families.invoke_calls import Invoking
from tilewave.chat.reader import Reading
from tilewave.chat.reply import Reply

_HEADER_STARTS = ("<|start|>", "to=", "<|message|>")


class Muse(Invoking):
    name, sign = "Muse", "<atem:function_calls>"
    think_start, think_end = "to=self<|message|>", "<|eom|>"
    other_marks = ("<|start|>", "<|message|>", "</atem:function_calls>")
    answer_opening = " to=user<|message|>"

    def __init__(self) -> None:
        super().__init__(["atem:function_calls"], "atem:")

    @property
    def end_of_thinking(self) -> str:
        return "<|eom|><|start|>assistant"

    def call_starts(self, names: Collection[str]) -> Sequence[str]:
        return [f" to={name}" for name in names]

    def read_reply(self, reply: Reply, start: str) -> Reading[None]:
        header = {"turn": None, "reasoning": "to=self", "answer": ""}[start]
        openings = list(self.openings) if reply.tools else []
        while True:
            if header is None:
                header = yield from reply.read_header(_HEADER_STARTS, "<|message|>")
            if header.endswith("to=self"):
                found = yield from reply.until([self.think_end], reply.reason)
            else:
                while (found := (yield from reply.until([self.think_end, *openings], reply.answer))) in openings:
                    openings = openings if (yield from self.try_calls(reply, self.sign)) else []
            if not found:
                return
            reply.mark()
            header = None
