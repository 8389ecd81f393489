"""MiniMax-M2: <minimax:tool_call>, around calls in tags."""

from tilewave.chat.families.invoke_calls import Invoking


class MiniMax(Invoking):
    name, sign = "MiniMax", "<minimax:tool_call>"
    other_marks = ("</minimax:tool_call>",)

    def __init__(self) -> None:
        super().__init__(["minimax:tool_call"])
