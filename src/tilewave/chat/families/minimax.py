"""MiniMax-M2: <minimax:tool_call>, around calls in tags."""

from tilewave.chat.families.invoke_calls import Invoking


class MiniMax(Invoking):
    name = "MiniMax"

    def __init__(self) -> None:
        super().__init__("minimax:tool_call")
