"""Tells a chat's reply, as it comes, into thinking, answer and calls."""

import json
import re
import secrets
import string
from typing import Any, NamedTuple

from transformers.utils.chat_parsing import ResponseParser

from tilewave.server.dialects import Call, Dialect, Region, Tools, template

Delta = dict[str, Any]  # as in OpenAI's chunks

_ID_LENGTH = 9  # Mistral's templates refuse any other, and anything but letters and digits


class Expected(NamedTuple):
    """What is known of a reply before it begins."""

    dialect: Dialect
    tools: Tools  # that it may call
    opening: str = ""  # the prompt's end, if that opens the thinking or the answer
    forced: Tools | None = None  # its answer is the arguments of this one tool, or {the name of one of these: them}
    one_call: bool = False


class ReplyParser:
    """Whitespace beside a mark is dropped. A call comes whole, and one that cannot be read comes as text."""

    def __init__(self, expected: Expected) -> None:
        dialect = expected.dialect
        thinking = {"open_pattern": rf"\A\s*{re.escape(dialect.think[0])}", "close": dialect.think[1]}
        regions: dict[str, Region] = (dialect.regions or {"reasoning": thinking}) | {"content": {}}
        if expected.tools and not expected.forced:
            regions["call"] = dialect.call
        self._expected = expected
        self._parser = ResponseParser(template({name: own | {"content": "text"} for name, own in regions.items()}), "")
        self._space = ""  # held back, in case a mark follows
        self._after_mark = False
        self._body = ""  # of a call
        self.calls = 0
        self.feed(expected.opening)

    @property
    def is_done(self) -> bool:
        return self._expected.one_call and self.calls > 0

    def feed(self, text: str) -> Delta:
        return self._delta(self._parser.feed(text), is_cut=False)

    def end(self, is_cut: bool) -> Delta:
        delta = self._delta(self._parser.finalize()[1], is_cut)
        if self._expected.forced:
            self._add_calls(delta, is_cut)
        elif self._space:
            merge(delta, {"content": self._space})
        return delta

    def _delta(self, events: list[dict[str, Any]], is_cut: bool) -> Delta:
        delta: Delta = {}
        for event in events:
            region = event["field"]
            if self.is_done:
                break
            if event["type"] != "region_chunk":
                if region != "content":
                    self._space, self._after_mark = "", True
                if region == "call" and event["type"] == "region_close":
                    self._add_calls(delta, is_cut)
            elif region == "call" or (self._expected.forced and region != "reasoning"):
                self._body += event["text"]
            else:
                self._add_text(delta, "reasoning_content" if region == "reasoning" else "content", event["text"])
        return delta

    def _add_text(self, delta: Delta, key: str, new: str) -> None:
        text = self._space + (new.lstrip() if self._after_mark else new)
        shown = text.rstrip()
        self._space = text[len(shown) :]
        if shown:
            self._after_mark = False
            merge(delta, {key: shown})

    def _add_calls(self, delta: Delta, is_cut: bool) -> None:
        body, self._body = self._body, ""
        if calls := [] if is_cut else self._read(body):
            for name, arguments in calls[: 1 if self._expected.one_call else None]:
                function = {"name": name, "arguments": json.dumps(arguments, ensure_ascii=False)}
                merge(
                    delta,
                    {"tool_calls": [{"index": self.calls, "id": _id(), "type": "function", "function": function}]},
                )
                self.calls += 1
        elif self._expected.forced:
            merge(delta, {"content": body})
        else:
            dialect = self._expected.dialect
            merge(delta, {"content": dialect.call.get("open", dialect.call_opening) + body})

    def _read(self, body: str) -> list[Call]:
        expected = self._expected
        try:
            if not expected.forced:
                calls = expected.dialect.read(body, expected.tools)
            elif len(expected.forced) == 1:
                calls = [(expected.forced[0]["function"]["name"], json.loads(body))]
            else:
                calls = list(json.loads(body).items())
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            return []
        return calls if all(isinstance(name, str) and isinstance(own, dict) for name, own in calls) else []


def merge(whole: Delta, more: Delta) -> Delta:
    for key, value in more.items():
        whole[key] = whole[key] + value if key in whole else value
    return whole


def _id() -> str:
    return "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(_ID_LENGTH))
