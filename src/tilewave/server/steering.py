"""Constrains a chat's reply: its thinking to a budget, its answer to a schema, and strict calls to theirs."""

import re
from collections import deque
from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tilewave.chat.parser import Expected
from tilewave.engine.detokenizer import Detokenizer
from tilewave.engine.grammar import Grammar, mask_bytes, token_mask

_LONGEST_TRIGGER = 400  # characters
_NEAR = 16  # characters between the end of a call's trigger and the place where the parser sees its arguments begin


class Trigger(NamedTuple):
    tool: str
    pattern: re.Pattern[str]
    grammar: Grammar


@dataclass(frozen=True, kw_only=True)
class Rules:
    expected: Expected
    vocabulary: int
    stop_tokens: Sequence[int]
    decode: Callable[[Sequence[int]], str]  # as for the reply's parser
    spelling: Callable[[str], Sequence[int]] = lambda text: ()
    thinking_budget: int | None = None
    end_of_thinking: Sequence[int] = ()
    answer: Grammar | None = None
    call_starts: Sequence[Sequence[int]] = ()  # with which a reply may turn away from that grammar
    triggers: Sequence[Trigger] = ()


class Steering:
    def __init__(self, rules: Rules) -> None:
        self._rules = rules
        self._family = rules.expected.family
        self._detokenizer = Detokenizer(rules.decode, ())
        self._text = ""
        self._phase: str = rules.expected.start
        self._budget = rules.thinking_budget
        self._forced: deque[int] = deque()
        self._answer_is_due = rules.answer is not None
        self._answer: Grammar | None = None
        self._call_starts: list[Sequence[int]] = []  # what is left of those that the answer has followed so far
        self._call: Grammar | None = None
        self._searched_from = 0
        self._held: list[tuple[str, int]] = []  # each strict call's tool, and the end of its trigger
        self._end_thinking_if_due()
        self._begin_answer_if_due()

    def copy(self) -> "Steering":
        other = copy(self)
        other._detokenizer, other._forced, other._held = (
            self._detokenizer.copy(),
            self._forced.copy(),
            self._held.copy(),
        )
        other._answer, other._call = self._answer and self._answer.copy(), self._call and self._call.copy()
        return other

    def is_held(self, name: str, place: int) -> bool:
        """The event loop asks this. The reply's text has reached it only after `advance`."""
        return any(tool == name and abs(end - place) <= _NEAR for tool, end in list(self._held))

    def allowed(self) -> np.ndarray | None:
        rules = self._rules
        if self._forced:
            return token_mask(rules.vocabulary, [self._forced[0]])
        if self._call:
            return self._call.allowed()
        if self._answer or self._call_starts:
            mask = token_mask(rules.vocabulary, (start[0] for start in self._call_starts))
            return mask | self._answer.allowed()[: mask_bytes(rules.vocabulary)] if self._answer else mask
        if self._answer_is_due and self._phase == "reasoning" and not self._has_call(self._text):
            return ~token_mask(rules.vocabulary, rules.stop_tokens)
        return None

    def advance(self, token: int) -> None:
        piece = self._detokenizer.add(token)
        self._text += piece
        if self._forced:
            self._forced.popleft()
        if self._call:
            self._call.advance(token)
            if self._call.is_complete:
                self._call, self._searched_from = None, len(self._text)
            return
        if self._answer or self._call_starts:
            self._follow_answer(token)
        if not self._answer:
            self._follow_thinking(piece)
            self._begin_answer_if_due()
            self._hold_calls(token, piece)

    def _follow_answer(self, token: int) -> None:
        self._call_starts = [start[1:] for start in self._call_starts if start[0] == token]
        if not all(self._call_starts):
            self._answer, self._call_starts = None, []
        elif self._answer and not self._answer.takes(token):
            self._answer = None

    def _follow_thinking(self, piece: str) -> None:
        think_start, think_end = self._family.think_start, self._family.think_end
        recent = self._text[-len(piece) - _LONGEST_TRIGGER :]
        if self._phase == "reasoning" and self._budget is not None:
            # Thinking that has run into a call is left alone, since its end would land in an argument.
            self._budget = None if self._has_call(recent) else self._budget - 1
        if self._phase == "turn" and (begun := self._text.lstrip()[: len(think_start)]):
            self._phase = "reasoning" if begun == think_start else "turn" if think_start.startswith(begun) else "answer"
        if self._phase == "reasoning" and think_end in recent:
            self._phase = "answer"
        self._end_thinking_if_due()

    def _end_thinking_if_due(self) -> None:
        if self._phase == "reasoning" and self._budget is not None and self._budget <= 0:
            self._budget = None
            self._forced.extend(self._rules.end_of_thinking)

    def _begin_answer_if_due(self) -> None:
        rules, opening = self._rules, self._family.answer_opening
        if not self._answer_is_due or self._phase == "reasoning" or self._forced:
            return
        if opening and rules.expected.start != "answer" and not self._text.endswith(opening):
            return
        assert rules.answer
        self._answer_is_due, self._answer = False, rules.answer.copy()
        self._call_starts = [] if opening else list(rules.call_starts)

    def _hold_calls(self, token: int, piece: str) -> None:
        while piece and not self._call:
            start = max(self._searched_from, len(self._text) - len(piece) - _LONGEST_TRIGGER)
            matches = ((trigger.pattern.search(self._text, start), trigger) for trigger in self._rules.triggers)
            if not (found := [(match.end(), trigger) for match, trigger in matches if match]):
                return
            end, trigger = min(found, key=lambda pair: pair[0])
            self._searched_from, grammar = end, trigger.grammar.copy()
            if self._catch_up(grammar, token, piece):
                self._held.append((trigger.tool, end))
                self._call = None if grammar.is_complete else grammar

    def _catch_up(self, grammar: Grammar, token: int, piece: str) -> bool:
        """The token that completes a trigger may go on beyond it. Returns whether the grammar allows that text."""
        if self._text[self._searched_from :] == piece and grammar.takes(token):
            self._searched_from = len(self._text)
        while self._searched_from < len(self._text) and not grammar.is_complete:
            if not all(map(grammar.takes, self._rules.spelling(self._text[self._searched_from]))):
                return False
            self._searched_from += 1
        return True

    def _has_call(self, text: str) -> bool:
        expected = self._rules.expected
        return bool(expected.tools) and not expected.is_forced and any(mark in text for mark in self._family.openings)
