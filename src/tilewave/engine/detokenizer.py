"""A reply's text, as it becomes final."""

from collections.abc import Callable, Sequence


class Detokenizer:
    """It holds back a character that lacks some of its bytes, and any text that could be the start of a stop string."""

    def __init__(self, decode: Callable[[Sequence[int]], str], stop: Sequence[str]) -> None:
        self._decode = decode
        self._stop = stop
        self._tokens: list[int] = []  # not yet decoded
        self._held = ""
        self.stopped = False

    def add(self, token: int) -> str:
        self._tokens.append(token)
        text = self._decode(self._tokens)
        if text.endswith("\ufffd"):
            # The whole characters before it may already complete a stop string.
            text = text.rstrip("\ufffd")
            if not any(stop in self._held + text for stop in self._stop):
                return ""
        self._tokens.clear()
        return self._release(text)

    def end(self) -> str:
        """Whatever was still held back."""
        if self.stopped:
            return ""
        return self._release(self._decode(self._tokens)) + self._held

    def _release(self, new: str) -> str:
        text, self._held = self._held + new, ""
        if found := [text.index(stop) for stop in self._stop if stop in text]:
            self.stopped = True
            return text[: min(found)]
        for start in range(len(text)):
            if any(stop.startswith(text[start:]) for stop in self._stop):
                self._held = text[start:]
                return text[:start]
        return text
