"""A model's chat template, run in transformers' sandbox, so that it keeps every message of a history."""

import inspect
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property, partial
from typing import Any

from tilewave.chat.families import family_of
from tilewave.chat.messages import IMAGE_MARK, Turn, image_mark
from tilewave.chat.probing import Adaptation
from tilewave.errors import IgnoredWarning, InvalidTypeError, InvalidValueError

Tools = Sequence[Any] | None

_PASSED_ON = ("add_generation_prompt", "continue_final_message", "documents")  # of transformers' own arguments
_END = "\ue000end of the reply so far\ue000"
_PLAIN_ROLES = ("user", "assistant", "tool")


class TemplateError(InvalidValueError):
    """The template's own words follow the reason, and may quote the prompt."""

    reason = "the chat template refused the prompt"


class ChatTemplate:
    def __init__(self, tokenizer: Any) -> None:
        """`tokenizer` is one of transformers'."""
        self._tokenizer = tokenizer
        self.source = str(tokenizer.chat_template or "")
        self.family = family_of(self.source)

    def render(self, turns: list[Turn], tools: Tools, arguments: Mapping[str, Any] | None, image_text: str = "") -> str:
        """As transformers does, unless the template would refuse the history or lose a later system message.

        `image_text` is what it writes for an image. The result has the image's mark in place of that.
        """
        arguments = self._checked(tools, arguments)
        has_calls = any("tool_calls" in turn for turn in turns)
        for name, given in (("tools", tools), ("tool_calls", has_calls)):
            if given and name not in self.source:
                warnings.warn(f"this model's chat template leaves {name} out", IgnoredWarning, stacklevel=1)
        is_plain = all(
            turn["role"] in _PLAIN_ROLES or (not index and turn["role"] == "system") for index, turn in enumerate(turns)
        )
        try:
            text = self._with_images(turns, tools, arguments, image_text)
            if is_plain or _first_lost(turns, self._apply(_tagged(turns), tools, arguments)) is None:
                return text
        except InvalidValueError:
            if any(callable(tool) for tool in tools or ()):  # which only transformers can describe
                raise
        return self.render_adapted(turns, tools, arguments, image_text)

    def render_adapted(
        self,
        turns: list[Turn],
        tools: Tools,
        arguments: Mapping[str, Any] | None,
        image_text: str = "",
        *,
        continues: bool = False,
    ) -> str:
        """Every message and tool is in the text, or this raises. With `continues`, the last message is left open."""
        arguments, failure = self._checked(tools, arguments), None
        if continues:
            turns = [*turns[:-1], turns[-1] | {"content": f"{turns[-1]['content']}{_END}"}]
            arguments |= {"add_generation_prompt": False}
        for adapt in self._adaptations():
            try:
                lost = _first_lost(turns, self._apply(*adapt(_tagged(turns), tools), arguments))
                if lost is None:
                    text = self._with_images(*adapt(turns, tools), arguments, image_text)
                    return text.rpartition(_END)[0] if continues else text
                role = turns[lost]["role"]
                raise InvalidValueError(f"the chat template would lose message {lost}: its role is {role!r:.40}")
            except InvalidValueError as error:
                failure = failure or error
        assert failure
        raise failure

    def _adaptations(self) -> Iterator[Adaptation]:
        """The second is for a history or a schema that the template's own code for tools cannot take."""
        yield self._native
        yield self._plain

    @cached_property
    def _native(self) -> Adaptation:
        return self._adaptation(tools_as_text=False)

    @cached_property
    def _plain(self) -> Adaptation:
        return self._adaptation(tools_as_text=True)

    def _adaptation(self, tools_as_text: bool) -> Adaptation:
        render = partial(self._apply, arguments=self._checked(None, None))
        return Adaptation(render, self.family, knows_developer="developer" in self.source, tools_as_text=tools_as_text)

    def _checked(self, tools: Tools, arguments: Mapping[str, Any] | None) -> dict[str, Any]:
        if not self.source:
            raise InvalidValueError("prompt is a chat, and this model has no chat template; give a string")
        if not isinstance(tools, list | tuple | None):
            raise InvalidTypeError(f"tools is {type(tools).__name__}; it must be a list of JSON schemas or functions")
        if not isinstance(arguments, Mapping | None):
            raise InvalidTypeError(f"template_args is {type(arguments).__name__}; it must be a dict")
        reserved = inspect.signature(self._tokenizer.apply_chat_template).parameters.keys() - _PASSED_ON
        if clashing := (arguments or {}).keys() & reserved:
            raise InvalidValueError(f"template_args has {min(clashing)!r}, which is no variable of a template")
        return {"add_generation_prompt": True, **(arguments or {})}

    def _with_images(self, turns: list[Turn], tools: Tools, arguments: Mapping[str, Any], image_text: str) -> str:
        """A template may set a user's image apart, so it is given those as parts. Others stay marks in a text."""
        marks: list[str] = []

        def in_parts(turn: Turn) -> Turn:
            pieces = IMAGE_MARK.split(turn["content"]) if turn["role"] == "user" and _has_text(turn) else []
            marks.extend(image_mark(int(number)) for number in pieces[1::2])
            parts = [
                {"type": "image"} if index % 2 else {"type": "text", "text": piece}
                for index, piece in enumerate(pieces)
                if piece
            ]
            return turn | {"content": parts} if pieces[1:] else turn

        if image_text:
            with suppress(TemplateError):
                first, *others = self._apply(list(map(in_parts, turns)), tools, arguments).split(image_text)
                if len(others) == len(marks):
                    return first + "".join(mark + text for mark, text in zip(marks, others, strict=True))
        return self._apply(turns, tools, arguments)

    def _apply(self, turns: list[Turn], tools: Tools, arguments: Mapping[str, Any]) -> str:
        try:
            listed = list(tools) if tools else None
            return self._tokenizer.apply_chat_template(turns, tools=listed, tokenize=False, **arguments)
        except Exception as error:  # a template may raise anything
            raise TemplateError(f"{TemplateError.reason}: {error}") from None


def _tagged(turns: list[Turn]) -> list[Turn]:
    """The same history with a short word in place of each text, and one more in each call."""
    tagged = []
    for index, turn in enumerate(map(dict, turns)):
        if _has_text(turn):
            turn["content"] = f"Z{index}Z"
        if "tool_calls" in turn:
            turn["tool_calls"] = [
                call | {"function": call["function"] | {"arguments": {"x": f"Z{index}c{number}Z"}}}
                for number, call in enumerate(turn["tool_calls"])
            ]
        tagged.append(turn)
    return tagged


def _first_lost(turns: list[Turn], tagged_text: str) -> int | None:
    words = set(tagged_text.split("Z"))
    for index, turn in enumerate(turns):
        calls = {f"{index}c{number}" for number in range(len(turn.get("tool_calls", ())))}
        if (_has_text(turn) and str(index) not in words) or not calls <= words:
            return index
    return None


def _has_text(turn: Turn) -> bool:
    return isinstance(turn["content"], str) and bool(turn["content"].strip())
