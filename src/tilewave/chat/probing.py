"""Finds out which rewrites a template needs, by rendering small histories and looking for their words."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

from tilewave.chat import history
from tilewave.chat.families import GENERIC
from tilewave.chat.families.family import Family
from tilewave.chat.history import Rewrite
from tilewave.chat.messages import REASONING, Turn
from tilewave.errors import InvalidValueError

Render = Callable[[list[Turn], Sequence[Any] | None], str]

# The order in which the rewrites apply.
_STAGES = (
    *("developer", "system", "late system", "parallel calls", "text beside calls", "calls", "results"),
    *("user after a result", "first turn", "alternation", "ids", "reasoning"),
)
_PARAMETERS = {"type": "object", "properties": {"x": {"type": "string", "description": "y"}}, "required": ["x"]}
_TOOL = {"type": "function", "function": {"name": "probe", "description": "Z0Z", "parameters": _PARAMETERS}}
_ROLES = {"s": "system", "d": "developer", "u": "user", "a": "assistant", "t": "tool"}


class Adaptation:
    """With `tools_as_text`, whatever the template could do with tools is done in plain turns instead."""

    def __init__(self, render: Render, family: Family, *, knows_developer: bool, tools_as_text: bool = False) -> None:
        self._render = render
        self._family = family
        self._chosen: dict[str, Rewrite] = {}
        self._choose("system", "su", history.system_as_user)
        if not knows_developer or not self._keeps("du"):
            self._chosen["developer"] = history.developer_as_system
        self._choose("alternation", "uuaau", history.alternating)
        self._choose("late system", "ssuasu", history.one_system_message)
        self._choose("first turn", "sau", history.user_first)
        self._choose("first turn", "s", history.user_first)

        as_text = tools_as_text or family is GENERIC
        self.lists_tools = not as_text and "Z0Z" in self._rendered(_specimen("u"))
        if as_text or not self._takes_calls():
            self._chosen |= {"calls": partial(history.calls_as_text, family), "alternation": history.alternating}
            if as_text or not self._keeps("uctauct"):
                self._chosen["results"] = history.results_as_text
            return
        self._choose("parallel calls", "uCtt", history.one_call_a_turn)
        bridges = (partial(history.reply_between_result_and_user, text) for text in ("", "..."))
        self._choose("user after a result", "uctu", *bridges)
        splits = [partial(history.text_before_calls, only_past=only_past) for only_past in (True, False)]
        self._choose("text beside calls", "uxtauxt", *splits)
        renamings = (partial(history.reasoning_as, name) for name in ("reasoning", "thinking", "thought"))
        self._choose("reasoning", "urt", *renamings, history.reasoning_as_part)
        self._choose("text beside calls", "uXt", *splits)  # gpt-oss refuses it only beside reasoning

    def __call__(self, turns: list[Turn], tools: Sequence[Any] | None) -> tuple[list[Turn], Sequence[Any] | None]:
        if tools and not self.lists_tools:
            turns, tools = history.with_tools_described(self._family, tools, turns), None
        return self._rewritten(turns), tools

    def _rewritten(self, turns: list[Turn]) -> list[Turn]:
        turns = history.stray_results_as_text(history.with_named_results(turns))
        for stage in _STAGES:
            turns = self._chosen[stage](turns) if stage in self._chosen else turns
        return turns

    def _takes_calls(self) -> bool:
        return self._choose("ids", "uctauct", history.short_ids) or self._choose(
            "calls", "uctauct", history.arguments_as_json
        )

    def _choose(self, stage: str, letters: str, *rewrites: Rewrite) -> bool:
        """Take the first rewrite with which the template keeps that history, if it needs one."""
        if self._keeps(letters):
            return True
        before = dict(self._chosen)
        for rewrite in rewrites:
            self._chosen[stage] = rewrite
            if self._keeps(letters):
                return True
        self._chosen = before
        return False

    def _keeps(self, letters: str) -> bool:
        """Whether every word is there, and those of the messages are in their order."""
        turns = _specimen(letters)
        text = self._rendered(turns, has_tools=bool(set(letters) & set("cCxrX")))
        later = turns[len(letters) - len(letters.lstrip("sd")) :]  # some move the system prompt to the last question
        places = [text.find(turn["content"]) for turn in later if turn["content"] and "tool_calls" not in turn]
        in_order = places == sorted(places)
        return in_order and "'thinking':" not in text and all(word in text for word in _words(turns))

    def _rendered(self, turns: list[Turn], has_tools: bool = True) -> str:
        try:
            return self._render(self._rewritten(turns), [_TOOL] if has_tools else None)
        except InvalidValueError:
            return ""


def _specimen(letters: str) -> list[Turn]:
    """A letter is a role; or a call (c), two calls (C), a call with text (x), reasoning (r) or both (X)."""
    turns, unanswered = [], []
    for number, letter in enumerate(letters, 1):
        turn: Turn = {"role": _ROLES.get(letter, "assistant"), "content": f"Z{number}Z" if letter in "sduatxX" else ""}
        if letter in "cCxrX":
            unanswered = [f"call_of_another_server_{number}{index}" for index in range(2 if letter == "C" else 1)]
            functions = ({"name": "probe", "arguments": {"x": f"Z{identity[-2:]}Z"}} for identity in unanswered)
            calls = zip(unanswered, functions, strict=True)
            turn["tool_calls"] = [{"id": identity, "type": "function", "function": call} for identity, call in calls]
        if letter in "rX":
            turn[REASONING] = "ZrZ"
        if letter == "t":
            turn["tool_call_id"] = unanswered.pop(0)
        turns.append(turn)
    return turns


def _words(turns: list[Turn]) -> Iterator[str]:
    for turn in turns:
        yield from (turn["content"], turn.get(REASONING, ""))
        yield from (call["function"]["arguments"]["x"] for call in turn.get("tool_calls", ()))
