"""Chat messages to text, through the model's template in transformers' sandbox."""

import inspect
import json
import re
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from tilewave.errors import IgnoredWarning, InvalidTypeError, InvalidValueError

Message = Mapping[str, Any]

_TRUSTED_ROLES = ("system", "developer", "assistant")
_PASSED_ON = ("add_generation_prompt", "continue_final_message", "documents")  # of transformers' own arguments
_MARKS = [chr(code) for code in range(0xFDD0, 0xFDF0)]  # Unicode keeps these for a program's internal use


def is_chat(prompt: Any) -> bool:
    return isinstance(prompt, Sequence) and len(prompt) > 0 and all(isinstance(turn, Mapping) for turn in prompt)


def normalized(message: Message) -> dict[str, Any]:
    """A message in OpenAI's form, as templates expect it: its content one string, and a call's arguments an object."""
    turn = dict(message)
    content, calls = turn.get("content"), turn.pop("tool_calls", None)
    if not isinstance(turn.get("role"), str) or (content is None and not calls):
        raise InvalidValueError("prompt has a chat message without 'role' and 'content'")
    if content is None:
        turn["content"] = ""
    elif isinstance(content, list | tuple) and all(isinstance(part, Mapping) and "type" in part for part in content):
        if not all(part["type"] == "text" and isinstance(part.get("text"), str) for part in content):
            raise InvalidValueError("prompt has a message with a part that is not text; tilewave reads only text")
        turn["content"] = "".join(part["text"] for part in content)
    if calls:
        if not isinstance(calls, list | tuple) or not all(isinstance(call, Mapping) for call in calls):
            raise InvalidTypeError("prompt has a message whose tool_calls are no list of objects")
        turn["tool_calls"] = [_with_parsed_arguments(call) for call in calls]
    return turn


def _with_parsed_arguments(call: Message) -> Message:
    function = call.get("function")
    if not isinstance(function, Mapping) or not isinstance(function.get("arguments"), str):
        return call
    try:
        return {**call, "function": {**function, "arguments": json.loads(function["arguments"] or "{}")}}
    except (ValueError, RecursionError) as error:
        raise InvalidValueError(f"prompt has a tool call whose arguments are not JSON: {error}") from None


def render(
    tokenizer: Any, turns: list[dict[str, Any]], tools: Sequence[Any] | None, template_args: Mapping[str, Any] | None
) -> str:
    if not tokenizer.chat_template:
        raise InvalidValueError("prompt is a chat, and this model has no chat template; give a string")
    if not isinstance(tools, list | tuple | None):
        raise InvalidTypeError(f"tools is {type(tools).__name__}; it must be a list of JSON schemas or functions")
    if not isinstance(template_args, Mapping | None):
        raise InvalidTypeError(f"template_args is {type(template_args).__name__}; it must be a dict")
    arguments = {"add_generation_prompt": True, **(template_args or {})}
    reserved = inspect.signature(tokenizer.apply_chat_template).parameters.keys() - _PASSED_ON
    if clashing := arguments.keys() & reserved:
        raise InvalidValueError(f"template_args has {min(clashing)!r}, which is no variable of a template")
    has_calls = any("tool_calls" in turn for turn in turns)
    for name, given in (("tools", tools), ("tool_calls", has_calls)):
        if given and name not in str(tokenizer.chat_template):
            warnings.warn(f"this model's chat template leaves {name} out", IgnoredWarning, stacklevel=1)
    try:
        return tokenizer.apply_chat_template(turns, tools=list(tools) if tools else None, tokenize=False, **arguments)
    except Exception as error:  # a template may raise anything
        raise InvalidValueError(f"the chat template refused the prompt: {error}") from None


def unused_mark(text: str) -> str:
    for mark in _MARKS:
        if mark not in text:
            return mark
    raise InvalidValueError("prompt holds all the noncharacters from U+FDD0 to U+FDEF; one must stay free")


def with_marked_controls(turn: dict[str, Any], controls: Sequence[str], mark: str) -> dict[str, Any]:
    """Put `mark` inside each control token that a user or a tool has spelled, so that it is not taken for one."""
    if turn["role"] in _TRUSTED_ROLES:
        return turn

    def marked(value: Any) -> Any:
        if isinstance(value, Mapping):
            return {marked(key): marked(member) for key, member in value.items()}
        if isinstance(value, list):
            return [marked(member) for member in value]
        if isinstance(value, tuple):
            return tuple(marked(member) for member in value)
        if isinstance(value, str) and (spelled := [re.escape(control) for control in controls if control in value]):
            return re.sub(f"(?={'|'.join(spelled)}).", lambda first: first[0] + mark, value, flags=re.DOTALL)
        return value

    return marked(turn)
