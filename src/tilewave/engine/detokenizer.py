"""A reply's text, as it becomes final."""

from collections.abc import Callable, Sequence
from copy import copy

_LONGEST_CHARACTER = 4  # bytes


class Detokenizer:
    """It holds back a character that lacks some of its bytes, and any text that could be the start of a stop string."""

    def __init__(self, decode: Callable[[Sequence[int]], str], stop: Sequence[str]) -> None:
        self._decode = decode
        self._stop = stop
        self._tokens: list[int] = []  # not yet decoded
        self._held = ""
        self.stop_string: str | None = None  # that has ended the reply

    def copy(self) -> "Detokenizer":
        other = copy(self)
        other._tokens = self._tokens.copy()
        return other

    def add(self, token: int) -> str:
        self._tokens.append(token)
        text = self._decode(self._tokens)
        if text.endswith("\ufffd") and len(self._tokens) > _LONGEST_CHARACTER and (done := self._take_finished(text)):
            return self._release(done)
        if text.endswith("\ufffd"):
            # The whole characters before it may already complete a stop string.
            text = text.rstrip("\ufffd")
            if not any(stop in self._held + text for stop in self._stop):
                return ""
        self._tokens.clear()
        return self._release(text)

    def end(self) -> str:
        """Whatever was still held back."""
        if self.stop_string:
            return ""
        return self._release(self._decode(self._tokens)) + self._held

    def _take_finished(self, text: str) -> str:
        """Of a long run that has not come to a character's end. Only its last tokens can still become one."""
        for count in range(len(self._tokens) - _LONGEST_CHARACTER + 1, 0, -1)[:_LONGEST_CHARACTER]:
            done = self._decode(self._tokens[:count])
            if done and done + self._decode(self._tokens[count:]) == text:
                del self._tokens[:count]
                return done
        return ""

    def _release(self, new: str) -> str:
        text, self._held = self._held + new, ""
        if found := [(text.index(stop), stop) for stop in self._stop if stop in text]:
            start, self.stop_string = min(found)
            return text[:start]
        for start in range(len(text)):
            if any(stop.startswith(text[start:]) for stop in self._stop):
                self._held = text[start:]
                return text[:start]
        return text
