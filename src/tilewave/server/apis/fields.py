"""Parameters that several APIs share."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from typing import Annotated, Any, Literal, TypeVar

from pydantic import AliasChoices, BaseModel, BeforeValidator, ConfigDict, FailFast, Field, model_validator

from tilewave.chat.reply import Tool
from tilewave.server.errors import bad
from tilewave.server.queries import MAX_TOOLS, Chat, Format, Query

MAX_BIASES = 1024

T = TypeVar("T")
Listed = Annotated[list[T], FailFast()]  # an error for each of a million items would take gigabytes
Stops = Annotated[
    Listed[Annotated[str, Field(min_length=1, max_length=256)]],
    Field(max_length=16),
    BeforeValidator(lambda given: [given] if isinstance(given, str) else given),
]
Name = Annotated[str, Field(min_length=1, max_length=256)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
TopLogprobs = Annotated[int, Field(ge=0, le=20)]
Objects = Listed[dict[str, Any]]
Tools = Annotated[Objects, Field(max_length=MAX_TOOLS)]

_SAMPLING = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty")


class Record(BaseModel):
    """A null is the same as no value."""

    model_config = ConfigDict(allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: Any) -> Any:
        return {name: value for name, value in given.items() if value is not None} if isinstance(given, dict) else given


class Function(Record):
    name: Name
    description: str = ""
    parameters: dict[str, Any] = Field({}, validation_alias=AliasChoices("parameters", "input_schema"))
    strict: bool = False

    @property
    def tool(self) -> Tool:
        parameters = self.parameters or {"type": "object", "properties": {}, "additionalProperties": False}
        return Tool(self.name, self.description, parameters, self.strict)


class Schema(Record):
    schema_: dict[str, Any] | None = Field(None, alias="schema")
    strict: bool = False


class ResponseFormat(Schema):
    """Chat completions have the schema one level down."""

    type: Literal["text", "json_object", "json_schema"]
    json_schema: Schema | None = None

    @property
    def format(self) -> Format | None:
        holder = self.json_schema or self
        if self.type == "json_schema" and holder.schema_ is None:
            raise bad("response_format", "json_schema.schema is missing")
        return None if self.type == "text" else Format(holder.schema_ or {"type": "object"}, holder.strict)


def _biases(given: Any) -> Any:
    """llama.cpp also takes a list of pairs, where false bans a token."""
    if isinstance(given, list | dict) and len(given) > MAX_BIASES:
        raise ValueError(f"it may have at most {MAX_BIASES} tokens")
    if isinstance(given, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in given):
        return {str(token): -100 if bias is False else bias for token, bias in given}
    return given


class Generation(Record):
    """What every API takes, be it in its own standard or in llama.cpp's and vLLM's additions."""

    temperature: float | None = Field(None, ge=0)
    top_k: int | None = Field(None, ge=-1)
    top_p: float | None = Field(None, ge=0, le=1)
    min_p: float | None = Field(None, ge=0, le=1)
    repetition_penalty: float | None = Field(
        None, gt=0, validation_alias=AliasChoices("repetition_penalty", "repeat_penalty")
    )
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    seed: int = -1
    stop: Stops = Field([], validation_alias=AliasChoices("stop", "stop_sequences"))
    logit_bias: Annotated[dict[int, Annotated[float, Field(ge=-100, le=100)]], BeforeValidator(_biases)] = {}
    ignore_eos: bool = False
    cache_prompt: bool = True
    cache_salt: str = ""
    stream: bool = False

    def query(self, prompts: Chat | Sequence[str | list[int]], **more: Any) -> Query:
        sampling = {name: value for name in _SAMPLING if (value := getattr(self, name)) is not None}
        sampling |= {"stop": self.stop, "seed": None if self.seed == -1 else self.seed % 2**63}
        sampling |= {"top_k": 0} if self.top_k == -1 else {}
        same = {
            name: getattr(self, name) for name in ("logit_bias", "ignore_eos", "cache_prompt", "cache_salt", "stream")
        }
        return Query(prompts=prompts, sampling=sampling, **same, **more)


class Templated(Generation):
    chat_template_kwargs: Annotated[dict[str, Any], Field(max_length=64)] = {}
    thinking_budget: int | None = Field(
        None,
        ge=-1,
        validation_alias=AliasChoices("thinking_budget_tokens", "reasoning_budget_tokens", "thinking_token_budget"),
    )

    def chat(self, messages: Sequence[Mapping[str, Any]], *, streams_calls: bool = True, **more: Any) -> Chat:
        """A stop string may cut a call at any place, so with one its arguments are not streamed."""
        given: dict[str, Any] = {"template_args": self.chat_template_kwargs, "thinking_budget": self.thinking_budget}
        return Chat(messages=messages, streams_calls=streams_calls and self.stream and not self.stop, **given | more)


def free_text_tool(custom: Mapping[str, Any]) -> Tool:
    """OpenAI's custom tools take one text, which the model writes as the only argument."""
    function, form = Function.model_validate(custom), custom.get("format")
    grammar = form.get("grammar", form) if isinstance(form, dict) else None
    definition = grammar.get("definition") if isinstance(grammar, dict) else None
    description = function.description + (
        f"\n\nThe input must follow this grammar:\n{definition}" if definition else ""
    )
    parameters = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}
    return Tool(function.name, description, parameters | {"additionalProperties": False}, strict=True)


def text_of(content: Any, param: str) -> str:
    """A string, or parts that are all text."""
    if isinstance(content, str | None):
        return content or ""
    texts = [part.get("text", part.get("refusal")) for part in parts_of(content, param)]
    if not all(isinstance(text, str) for text in texts):
        raise bad(param, "it has a part that is not text, where tilewave reads only text")
    return "\n\n".join(map(str, texts))


def content_of(content: Any, param: str) -> str | list[dict[str, Any]]:
    """Of a user or a tool, in the form of chat completions. Its images are in Anthropic's form or that of Responses."""
    if not isinstance(content, list) or not any(map(_is_image, parts_of(content, param))):
        return text_of(content, param)
    parts: list[dict[str, Any]] = []
    for are_images, group in groupby(content, _is_image):
        alike = list(group)
        parts += map(_image, alike) if are_images else [{"type": "text", "text": text_of(alike, param)}]
    return parts


def _is_image(part: dict[str, Any]) -> bool:
    return part.get("type") in ("image", "input_image")


def _image(part: dict[str, Any]) -> dict[str, Any]:
    url = part.get("image_url")
    if isinstance(source := part.get("source"), dict):
        url = f"data:;base64,{source.get('data')}" if source.get("type") == "base64" else source.get("url")
    return {"type": "image_url", "image_url": url}


def parts_of(content: Any, param: str) -> Iterator[dict[str, Any]]:
    if not isinstance(content, list) or not all(isinstance(part, dict) for part in content):
        raise bad(param, "content must be a string or a list of objects")
    return iter(content)
