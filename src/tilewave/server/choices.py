"""One choice of a response: it takes a request's events, and gives OpenAI's objects, in pieces or whole."""

from collections.abc import Callable, Sequence
from typing import Any

from tilewave.engine.request import Event, Logprobs
from tilewave.server.replies import Delta, Expected, ReplyParser, merge

Piece = dict[str, Any]

_LEAST_LOGPROB = -9999.0  # JSON has no infinity


class TextChoice:
    def __init__(self, index: int, spell: Callable[[int], str]) -> None:
        self.index = index
        self.tokens = 0
        self.finish_reason: str | None = None
        self._spell = spell
        self._offset = 0
        self._whole: Delta = {}
        self._logprobs: Delta = {}

    def add(self, events: Sequence[Event]) -> Piece | None:
        """The piece that these events add to a stream, if they add any."""
        self.tokens += len(events)
        self.finish_reason = events[-1].finish_reason
        logprobs: Delta = {}
        for event in events:
            if event.logprobs and event.token is not None and event.token not in event.request.stop_tokens:
                merge(logprobs, self._scored(event.token, event.text, event.logprobs))
        delta = self._delta("".join(event.text for event in events))
        merge(self._whole, delta)
        for key, values in logprobs.items():
            self._logprobs.setdefault(key, []).extend(values)
        return self._object(self._piece(delta), logprobs) if delta or logprobs or self.finish_reason else None

    def whole(self) -> Piece:
        return self._object(self._piece(self._whole), self._logprobs)

    def _object(self, fields: Piece, logprobs: Delta) -> Piece:
        return {"index": self.index, **fields, "logprobs": logprobs or None, "finish_reason": self.finish_reason}

    def _delta(self, text: str) -> Delta:
        return {"text": text} if text else {}

    def _piece(self, delta: Delta) -> Piece:
        return {"text": "", **delta}

    def _scored(self, token: int, text: str, logprobs: Logprobs) -> Delta:
        offset, self._offset = self._offset, self._offset + len(text)
        top = {self._spell(other): max(value, _LEAST_LOGPROB) for other, value in logprobs.top}
        values = self._spell(token), max(logprobs.chosen, _LEAST_LOGPROB), top, offset
        keys = ("tokens", "token_logprobs", "top_logprobs", "text_offset")
        return {key: [value] for key, value in zip(keys, values, strict=True)}


class ChatChoice(TextChoice):
    def __init__(self, index: int, spell: Callable[[int], str], expected: Expected) -> None:
        super().__init__(index, spell)
        self._parser = ReplyParser(expected)
        self._opening = {"role": "assistant"}

    def whole(self) -> Piece:
        message: Delta = {"role": "assistant", "content": None if self._parser.calls else "", **self._whole}
        for call in message.get("tool_calls", ()):
            del call["index"]
        return self._object({"message": message}, self._logprobs)

    def _delta(self, text: str) -> Delta:
        delta = self._parser.feed(text)
        if self._parser.is_done:
            self.finish_reason = "stop"
        elif self.finish_reason:
            merge(delta, self._parser.end(is_cut=self.finish_reason == "length"))
        if self.finish_reason == "stop" and self._parser.calls:
            self.finish_reason = "tool_calls"
        return delta

    def _piece(self, delta: Delta) -> Piece:
        opening, self._opening = self._opening, {}
        return {"delta": opening | delta}

    def _scored(self, token: int, text: str, logprobs: Logprobs) -> Delta:
        top = [self._entry(*own) for own in logprobs.top]
        return {"content": [self._entry(token, logprobs.chosen) | {"top_logprobs": top}]}

    def _entry(self, token: int, logprob: float) -> Piece:
        """A token that is only part of a character has no bytes to give."""
        text = self._spell(token)
        spelled = None if "\ufffd" in text else list(text.encode())
        return {"token": text, "logprob": max(logprob, _LEAST_LOGPROB), "bytes": spelled}
