"""How each family of models marks its thinking and its calls of tools. A model's chat template shows its family."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from transformers.utils.chat_parsing import parse_response

from tilewave.checkpoints.tokenizer import Tokenizer

Tools = list[dict[str, Any]]
Call = tuple[str, Any]  # a name and its arguments
Region = dict[str, Any]  # a field of transformers' response templates


@dataclass(frozen=True)
class Dialect:
    name: str
    call: Region
    read: Callable[[str, Tools], list[Call]]  # the calls within that region; it raises if there are none
    think: tuple[str, str] = ("<think>", "</think>")
    regions: dict[str, Region] = field(default_factory=dict)  # in place of the one that `think` makes
    marks: tuple[str, ...] = ("<tool_call>", "</tool_call>", "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>")
    answer_opening: str = ""  # what must follow the prompt, for an answer to come next
    call_opening: str = ""  # where a pattern opens a call: the text that it takes
    knows_tools: bool = True  # if not, the server describes them to the model

    def opening(self, tokenizer: Tokenizer, prompt: list[int]) -> str:
        """The mark that opens the thinking, if the template has put it at the prompt's end."""
        return self.think[0] * tokenizer.decode(prompt[-8:]).rstrip().endswith(self.think[0])


def template(fields: dict[str, Region]) -> dict[str, Any]:
    return {"start_anchor": "<no prompt is given>", "fields": fields}


def _json_call(body: str, _: Tools) -> list[Call]:
    call = json.loads(body)
    return [(call["name"], call.get("arguments", {}))]


def _llama_call(body: str, _: Tools) -> list[Call]:
    call = json.loads("{" + body)
    return [(call["name"], call["parameters"])]


def _harmony_call(body: str, _: Tools) -> list[Call]:
    header, arguments = body.split("<|message|>", 1)
    return [(re.split(r"[\s<]", header.removeprefix("functions."))[0], json.loads(arguments))]


def _mistral_calls(body: str, _: Tools) -> list[Call]:
    if body.lstrip().startswith("["):
        return [(call["name"], call["arguments"]) for call in json.loads(body)]
    parts = (call.split("[ARGS]", 1) for call in body.split("[TOOL_CALLS]"))
    return [(name.partition("[CALL_ID]")[0].strip(), json.loads(arguments)) for name, arguments in parts]


def _named_call(name: str, content: str, options: dict[str, Any], body: str, tools: Tools) -> list[Call]:
    """A name, and then arguments that transformers reads and gives the types of the tool's schema."""
    shape = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}
    region = {"open_pattern": rf"\A\s*{name}", "content": content, "content_args": options, "transform": shape}
    function = parse_response(body + " ", template({"call": region}), prefix="", tools=tools)["call"]["function"]
    return [(function["name"], function["arguments"])]


_TAGGED = {"open": "<tool_call>", "close": "</tool_call>"}
_QWEN_ARGUMENTS = {"tag_pattern": r"<parameter=(?P<key>[^>\n]+)>\n?(?P<value>.*?)\n?</parameter>"}
_GLM_ARGUMENTS = {"tag_pattern": r"<arg_key>(?P<key>.*?)</arg_key>\s*<arg_value>(?P<value>.*?)</arg_value>"}
_GEMMA_ARGUMENTS = {"unquoted_keys": True, "string_delims": [['<|"|>', '<|"|>']]}
_HARMONY_START = r"(?:<\|start\|>assistant)?"

GENERIC = Dialect("generic", _TAGGED, _json_call, knows_tools=False)
# Each has the text that its templates hold. The first that fits is taken.
DIALECTS = {
    "<|channel|>": Dialect(
        "gpt-oss",
        {"open_pattern": rf"{_HARMONY_START}(?:<\|channel\|>\w+)? to=", "close": "<|end|>"},
        _harmony_call,
        regions={
            name: {"open_pattern": rf"{_HARMONY_START}<\|channel\|>(?:{channel})[^=]{{0,40}}?<\|message\|>"}
            | {"close": "<|end|>"}
            for name, channel in (("reasoning", "analysis"), ("answer", "final|commentary"))
        },
        answer_opening="<|channel|>final<|message|>",
    ),
    "<|tool_call>": Dialect(
        "Gemma 4",
        {"open": "<|tool_call>", "close": "<tool_call|>"},
        partial(_named_call, r"call:(?P<name>[^{]+)", "json", _GEMMA_ARGUMENTS),
        think=("<|channel>thought", "<channel|>"),
    ),
    "<arg_key>": Dialect("GLM", _TAGGED, partial(_named_call, r"(?P<name>[\w.-]+)", "xml-inline", _GLM_ARGUMENTS)),
    "<parameter=": Dialect(
        "Qwen3.5", _TAGGED, partial(_named_call, r"<function=(?P<name>[^>\n]+)>", "xml-inline", _QWEN_ARGUMENTS)
    ),
    "<tool_call>": Dialect("Qwen", _TAGGED, _json_call),
    "[TOOL_CALLS]": Dialect(
        "Mistral",
        {"open": "[TOOL_CALLS]"},
        _mistral_calls,
        think=("[THINK]", "[/THINK]"),
        marks=("[TOOL_CALLS]", "[ARGS]", "[CALL_ID]"),
    ),
    "Environment: ipython": Dialect(
        "Llama 3", {"open_pattern": r'\A\s*\{(?=\s*"(?:name|type)")'}, _llama_call, call_opening="{"
    ),
}


def dialect_of(chat_template: str) -> Dialect:
    return next((dialect for sign, dialect in DIALECTS.items() if sign in chat_template), GENERIC)
