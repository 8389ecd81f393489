"""Makes a chat into a prompt, and says what its reply may be."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from tilewave.chat import schemas
from tilewave.chat.messages import History, history_of
from tilewave.chat.parser import Expected, Start, start_after
from tilewave.chat.reply import Tool
from tilewave.chat.template import TemplateError
from tilewave.engine import json_schema
from tilewave.engine.requester import Requester
from tilewave.errors import InvalidValueError
from tilewave.server import call_grammars
from tilewave.server.call_grammars import CallGrammar, forced_schema
from tilewave.server.errors import HttpError, bad
from tilewave.server.queries import MAX_MESSAGES, MAX_TOOLS, Chat, Format
from tilewave.server.steering import Rules, Steering, Trigger

MAX_TOOL_VALUES = 2**15  # objects and arrays in the schemas of all tools
MAX_GRAMMAR_BYTES = 2**19  # for all tools that decoding holds to their schemas
MAX_CALLS = 4096  # in a history

_CHOOSES_THE_ENDING = {"add_generation_prompt", "continue_final_message"}


class Prepared(NamedTuple):
    tokens: list[int]
    expected: Expected
    steering: Steering | None


class Chats:
    def __init__(self, requester: Requester, template_args: Mapping[str, Any], thinking_budget: int | None) -> None:
        self._requester = requester
        self._tokenizer = requester.tokenizer
        self._template_args = template_args
        self._thinking_budget = thinking_budget

    def decode(self, tokens: Sequence[int]) -> str:
        return self._tokenizer.continuation(tokens, shown=self._tokenizer.template.family.marks)

    def tokens(self, chat: Chat, limit: int, salt: bytes = b"") -> tuple[list[int], Start]:
        """The prompt, and what its end has opened."""
        _check_size(chat)
        family, (turns, images) = self._tokenizer.template.family, history_of(chat.messages)
        if not all(isinstance(image, bytes) for image in images):
            raise bad("messages", "an image must be an image_url part with a data URL")
        arguments = {**({"enable_thinking": True} if chat.effort else {}), **chat.default_args, **self._template_args}
        if chat.effort == "none" or self._budget(chat) == 0:
            arguments["enable_thinking"] = False
        arguments |= chat.template_args
        last = turns[-1]
        continues = (
            last["role"] == "assistant" and "tool_calls" not in last and not arguments.keys() & _CHOOSES_THE_ENDING
        )
        if continues and not last["content"] and len(turns) > 1:
            turns, continues = turns[:-1], False
        render = partial(self._tokenizer.template.render_adapted, continues=continues)
        history, tools = History(turns, images), list(map(_described, chat.tools))
        encode = partial(self._requester.chat_tokens, history, tools, render=render, limit=limit, salt=salt)
        try:
            tokens = encode({"reasoning_effort": chat.effort} | arguments if chat.effort else arguments)
        except TemplateError:
            if not chat.effort:
                raise
            tokens = encode(arguments)  # the effort is a hint, and a template may know other levels
        if continues:
            _, mark, thinking = str(last["content"]).rpartition(family.think_start)
            return tokens, "reasoning" if mark and family.think_end not in thinking else "answer"
        return tokens, start_after(family, self._tokenizer.decode(tokens[-8:]))

    def prepare(self, chat: Chat, form: Format | None, salt: bytes) -> Prepared:
        tokens, start = self.tokens(chat, self._requester.context, salt)
        family, tools = self._tokenizer.template.family, {tool.name: tool for tool in chat.tools}
        if unknown := [name for name in chat.forced if name not in tools]:
            raise bad("tool_choice", f"it asks for {unknown[0]!r:.80}, which is not among tools")
        tools = {name: tools[name] for name in chat.forced} or tools
        held = _held_schemas([tool for tool in tools.values() if tool.strict or chat.forced])
        schema = forced_schema(held) if chat.forced else form and enforceable(form, "response_format")
        if schema is not None and start == "turn" and family.answer_opening and (chat.forced or not tools):
            tokens, start = tokens + self._encode(family.answer_opening), "answer"
        has_sets = form and form.strict and not chat.forced and schemas.has_sets(form.schema)
        expected = Expected(family, tools, start, bool(chat.forced), chat.one_call, chat.streams_calls)
        expected = replace(expected, sets=form.schema) if form and has_sets else expected
        budget = self._budget(chat)
        if schema is None and not held and budget is None:
            return Prepared(tokens, expected, None)
        rules = Rules(
            expected=expected,
            vocabulary=self._requester.vocabulary,
            stop_tokens=[token for token in self._tokenizer.stop_tokens if token < self._requester.vocabulary],
            decode=self.decode,
            thinking_budget=budget,
            end_of_thinking=self._encode(family.end_of_thinking),
        )
        if schema is not None:
            rules = replace(rules, answer=self._requester.grammars.of_schema(schema))
        if tools and not chat.forced:
            starts = [self._encode(text) for text in family.call_starts(tools)] if schema is not None else []
            # A text's last token may merge with what follows it.
            rules = replace(rules, call_starts=[start[:-1] or start for start in starts])
        if held and not chat.forced:
            rules = replace(
                rules, triggers=list(self._triggers(held, list(tools))), spelling=self._requester.grammars.spelling
            )
        return Prepared(tokens, expected, Steering(rules))

    def _triggers(self, held: Mapping[str, Mapping[str, Any]], names: Sequence[str]) -> Iterator[Trigger]:
        grammars, size = self._requester.grammars, 0
        for name, schema in held.items():
            is_prefix = any(other != name and other.startswith(name) for other in names)
            for form in self._tokenizer.template.family.strict_calls(name, is_prefix):
                try:
                    text = CallGrammar(form, schema, grammars.special_tokens).text
                    if (size := size + len(text)) > call_grammars.MAX_BYTES:
                        raise bad("tools", "the strict tools' grammars are too large; make fewer of them strict")
                    yield Trigger(name, re.compile(form.trigger), grammars.of_lark(text))
                except InvalidValueError as error:
                    raise bad("tools", f"{name}: {error}") from None

    def _budget(self, chat: Chat) -> int | None:
        budget = self._thinking_budget if chat.thinking_budget is None else chat.thinking_budget
        return None if budget is None or budget < 0 else budget

    def _encode(self, text: str) -> list[int]:
        return self._tokenizer.encode(text, special=False)


def enforceable(form: Format, param: str) -> dict[str, Any]:
    try:
        schema, dropped = json_schema.enforceable(form.schema)
    except InvalidValueError as error:
        raise bad(param, str(error)) from None
    if form.strict and (refused := dropped - {"uniqueItems"}):  # the parser takes repeats out
        raise bad(
            param, f"decoding cannot enforce {', '.join(sorted(refused))}; leave that out, or set strict to false"
        )
    return schema


def _held_schemas(tools: Sequence[Tool]) -> dict[str, dict[str, Any]]:
    if len(json.dumps([tool.parameters for tool in tools], ensure_ascii=False).encode()) > MAX_GRAMMAR_BYTES:
        raise bad("tools", f"the schemas of strict or required tools may have {MAX_GRAMMAR_BYTES} bytes in all")
    held = {tool.name: enforceable(Format(tool.parameters, tool.strict), "tools") for tool in tools}
    for name, schema in held.items():
        are_names = isinstance(required := schema.get("required", []), list) and set(map(type, required)) <= {str}
        if not are_names or not isinstance(schema.get("properties", {}), dict):
            raise bad("tools", f"{name}: properties must be an object, and required a list of strings")
    return held


def _check_size(chat: Chat) -> None:
    calls = (message.get("tool_calls") for message in chat.messages)
    counts = len(chat.messages), sum(len(listed) for listed in calls if isinstance(listed, list)), len(chat.tools)
    limits = MAX_MESSAGES, MAX_CALLS, MAX_TOOLS
    for name, count, limit in zip(("messages", "tool calls", "tools"), counts, limits, strict=True):
        if count > limit:
            raise HttpError(400, f"the request has more than {limit} {name}")
    if not chat.messages:
        raise HttpError(400, "the request has no message")
    for count, (_, depth) in enumerate(schemas.nested([tool.parameters for tool in chat.tools])):
        if depth > json_schema.MAX_DEPTH + 1:
            raise bad("tools", f"a schema is nested more than {json_schema.MAX_DEPTH} deep")
        if count > MAX_TOOL_VALUES:
            raise bad("tools", f"their schemas have more than {MAX_TOOL_VALUES} objects and arrays")


def _described(tool: Tool) -> dict[str, Any]:
    return {
        "type": "function",
        "function": {"name": tool.name, "description": tool.description, "parameters": tool.parameters},
    }
