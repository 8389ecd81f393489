"""Muse Glimmer: a reply is several messages, each to the model itself, to a tool or to the user. Calls are in tags."""

from collections.abc import Collection, Sequence

from tilewave.chat.families.invoke_calls import Invoking
from tilewave.chat.reader import Reading
from tilewave.chat.reply import Reply

_HEADER_STARTS = ("<|start|>", "to=", "<|message|>")


class Muse(Invoking):
    name = "Muse"
    think_start, think_end = "to=self<|message|>", "<|eom|>"
    other_marks = ("<|start|>", "<|message|>")
    answer_opening = " to=user<|message|>"

    def __init__(self) -> None:
        super().__init__("atem:function_calls", "atem:")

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
                pieces: list[str] = []
                if (yield from reply.peek(*_HEADER_STARTS)):
                    yield from reply.until(["<|message|>"], pieces.append)
                    reply.mark()
                header = "".join(pieces)
            if header.endswith("to=self"):
                found = yield from reply.until([self.think_end], reply.reason)
            else:
                while (found := (yield from reply.until([self.think_end, *openings], reply.answer))) in openings:
                    openings = openings if (yield from self.try_calls(reply, self.sign)) else []
            if not found:
                return
            reply.mark()
            header = None
