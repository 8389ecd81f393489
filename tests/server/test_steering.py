"""A model that writes at random, under a strict tool, a schema or a thinking budget."""

import json
import random
from datetime import date
from pathlib import Path
from typing import Annotated, Literal

import jsonschema
import numpy as np
import openai
import pydantic
import pytest
from chats import NAMED, parsed
from scripted import tokenizer_of

from tilewave.chat.reply import Tool
from tilewave.checkpoints.tokenizer import Tokenizer
from tilewave.engine.limits import Limits
from tilewave.engine.requester import Abilities, Requester
from tilewave.server.chats import Chats
from tilewave.server.errors import HttpError
from tilewave.server.queries import Chat, Format

HELLO = [{"role": "user", "content": "Hello"}]


class Point(pydantic.BaseModel):
    x: Annotated[int, pydantic.Field(ge=0, le=9)]


class Order(pydantic.BaseModel):
    text: str
    note: str | None
    size: Literal["big", "7"]
    code: Annotated[str, pydantic.Field(pattern="^[0-9]{3}$")]
    at: Annotated[list[Point], pydantic.Field(max_length=2)]
    flags: set[bool]


STRICT = Tool("order", "", openai.pydantic_function_tool(Order)["function"]["parameters"], strict=True)
OPTIONAL = Tool("order", "", STRICT.parameters | {"required": ["size"]}, strict=True)
OTHER = Tool("order_all", "", {"type": "object"})


class Writer:
    """Its tokens are bytes and the family's marks. It writes a text, or else whatever is allowed."""

    def __init__(self, family):
        self.family = NAMED[family]
        marks = [mark for mark in self.family.marks if len(mark) > 4 and mark.count("<") < 2 and mark[-1] != "t"]
        loaded = tokenizer_of(controls=[mark for mark in marks if "DSML" not in mark or "<" not in mark])
        self.tokenizer = Tokenizer("the test", lambda: loaded, [])
        self.tokenizer.template.family = self.family
        self.chats = Chats(Requester(self.tokenizer, len(loaded), Limits(9999), Abilities()), {}, None)
        self.size, self.end, self.random = len(loaded), loaded.eos_token_id, random.Random(family)
        self.rare = {token for token in range(self.size) if not self.tokenizer.token_bytes(token).isascii()}

    def begin(self, form=None, **chat):
        _, self.expected, self.steering = self.chats.prepare(Chat(messages=HELLO, **chat), form, b"")
        self.tokens = []

    def allowed(self):
        mask = self.steering.allowed()
        return None if mask is None else np.flatnonzero(np.unpackbits(mask, bitorder="little")[: self.size]).tolist()

    def write(self, text):
        """As far as it is allowed."""
        for token in self.tokenizer.encode(text, special=False):
            if token not in (self.allowed() or [token]):
                return
            self.add(token)

    def add(self, token):
        self.tokens.append(token)
        self.steering.advance(token)

    def babble(self, closing=""):
        """Until it is free again. Now and then it tries to close a text."""
        while (allowed := self.allowed()) and self.end not in allowed:
            if len(allowed) > 150 and self.random.random() < 0.3:
                self.write(closing)
            if allowed := self.allowed():
                self.add(self.random.choice([token for token in allowed if token not in self.rare] or allowed))

    def reply(self):
        return parsed(self.expected, self.chats.decode(self.tokens), is_held=self.steering.is_held)


@pytest.mark.parametrize("family", NAMED)
@pytest.mark.parametrize("tool", [STRICT, OPTIONAL], ids=["required", "optional"])
def test_a_strict_call_follows_its_schema(family, tool):
    writer = Writer(family)
    call = writer.family.write([{"name": "order", "arguments": {"WRONG": 1}}]).removeprefix("<|end|><|start|>assistant")
    tags = writer.family.strict_calls("order", True)[0].tags
    for _ in range(8):
        writer.begin(tools=[tool, OTHER])
        writer.write(call)
        assert "WRONG" not in writer.chats.decode(writer.tokens)
        writer.babble(tags.text_closing if tags else '"')
        writer.write("]" if family in ("Granite", "Nemotron", "Lfm2") else "")
        ((name, arguments),) = writer.reply()[2]
        assert name == "order"
        jsonschema.validate(arguments, tool.parameters)


@pytest.mark.parametrize("family", NAMED)
def test_a_reply_beside_tools_is_a_call_or_follows_its_format(family):
    writer, form = Writer(family), Format(Point.model_json_schema() | {"additionalProperties": False})
    call = writer.family.write([{"name": "order_all", "arguments": {"a": 1}}]).removeprefix("<|end|><|start|>assistant")
    writer.begin(form, tools=[OTHER])
    writer.write(call)
    assert writer.reply() == ("", "", [("order_all", {"a": 1})])
    writer.begin(form, tools=[OTHER])
    writer.write(writer.family.answer_opening + '{"x": many}')
    writer.babble()
    assert Point.model_validate_json(writer.reply()[1]).x in range(10)


@pytest.mark.parametrize("family", ["Qwen", "GptOss", "Gemma4", "Mistral"])
def test_thinking_ends_at_its_budget(family):
    writer = Writer(family)
    writer.begin(thinking_budget=5)
    writer.write(writer.family.think_start + "abcdefghij")
    writer.babble()
    writer.write(writer.family.answer_opening + "Done.")
    assert writer.reply() == ("abcde", "Done.", [])


class Disc(pydantic.BaseModel):
    kind: Literal["disc"]


class Ring(pydantic.BaseModel):
    kind: Literal["ring"]


class Tree(pydantic.BaseModel):
    left: "Tree | None"


KINDS = [
    set[bool],
    Path,
    date,
    tuple[bool, bool],
    dict[Literal["a"], bool],
    pydantic.AnyUrl,
    bytes,
    Tree,
    frozenset[int],
]
KINDS += [
    Annotated[Disc | Ring, pydantic.Field(discriminator="kind")],
    pydantic.condecimal(max_digits=3),
    pydantic.UUID4,
]
FROM_ZOD = [
    {"type": "object", "propertyNames": {"type": "string"}, "additionalProperties": {"type": "boolean"}},
    {"anyOf": [{"not": {}}, {"type": "boolean"}]},
    {"type": "string", "format": "email", "pattern": r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]@a\.b$"},
    {"type": "string", "format": "base64", "contentEncoding": "base64"},
    {"type": "array", "items": [{"type": "boolean"}], "minItems": 1, "maxItems": 1},
    {"type": "integer", "minimum": -9007199254740991, "maximum": 9007199254740991},
    {"oneOf": [{"type": "object", "properties": {name: {"type": "boolean"}}} for name in "ab"]},
    {"allOf": [{"type": "object", "properties": {name: {"type": "boolean"}}} for name in "ab"]},
]


@pytest.mark.parametrize("schema", [pydantic.TypeAdapter(kind).json_schema() for kind in KINDS] + FROM_ZOD)
def test_the_schemas_of_pydantic_and_zod_are_taken(schema):
    writer = Writer("Qwen")
    writer.begin(Format({"$schema": "http://json-schema.org/draft-07/schema#"} | schema))
    writer.babble('"')
    json.loads(writer.reply()[1])


@pytest.mark.parametrize(
    ("schema", "keyword"),
    [
        ({"type": "array", "contains": {"const": 1}}, "contains"),
        ({"type": "array", "uniqueItems": True, "minItems": 2}, "uniqueItems"),
        ({"properties": {"a": {"not": {"const": 1}}}}, "not"),
        ({"type": "string", "pattern": "^(?!a)"}, "pattern"),
        ({"oneOf": [{"type": "integer"}, {"type": "number"}]}, "oneOf"),
    ],
)
def test_a_strict_schema_that_cannot_be_enforced_is_refused(schema, keyword):
    writer = Writer("Qwen")
    writer.begin(Format(schema))
    with pytest.raises(HttpError, match=f"cannot enforce {keyword}"):
        writer.begin(Format(schema, strict=True))


@pytest.mark.parametrize("schema", [{"required": [{}]}, {"required": "a"}, {"properties": []}])
def test_a_strict_tool_with_a_malformed_schema_is_refused(schema):
    with pytest.raises(HttpError, match="required a list of strings"):
        Writer("Qwen35").begin(tools=[Tool("f", "", schema, strict=True)])
