"""Grammars that hold a tool's call to its schema."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from tilewave.chat import schemas
from tilewave.chat.families.family import StrictCall, Tags
from tilewave.chat.families.json_calls import dumps
from tilewave.errors import InvalidValueError

MAX_BYTES = 2**21  # of all the grammars for one request

# A model may write compact JSON, but no runs of whitespace.
_OPTIONS = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
_HEAD = '%llguidance {"no_forcing": true}'  # the model may split a text into tokens as it likes
_NEEDS_JSON = {"$ref", "allOf", "anyOf", "enum", "const", "patternProperties", "minProperties", "maxProperties"}


def forced_schema(parameters: Mapping[str, Mapping[str, Any]]) -> dict[str, Any]:
    """One tool's arguments, or an object with one tool's name as its only key."""
    if len(parameters) == 1:
        return {"type": "object", **next(iter(parameters.values()))}
    choices, definitions = [], {}
    for index, (name, schema) in enumerate(parameters.items()):
        definitions[str(index)] = _moved({"type": "object", **schema}, f"#/$defs/{index}")
        choices.append({"properties": {name: {"$ref": f"#/$defs/{index}"}}, "required": [name]})
    closed = {"type": "object", "additionalProperties": False}
    return {"anyOf": [closed | choice for choice in choices], "$defs": definitions}


def _moved(value: Any, place: str) -> Any:
    """A schema whose references lead into the copy of its root at that place."""
    if isinstance(value, list):
        return [_moved(member, place) for member in value]
    if not isinstance(value, Mapping):
        return value
    moved = {key: _moved(member, place) for key, member in value.items() if key != "$id" or not isinstance(member, str)}
    if isinstance(reference := moved.get("$ref"), str) and reference.partition("/")[0] == "#":
        moved["$ref"] = place + reference[1:]
    return moved


class CallGrammar:
    """In llguidance's Lark, from the end of the call's trigger."""

    def __init__(self, form: StrictCall, schema: Mapping[str, Any], special_tokens: Mapping[str, int]) -> None:
        self._schema = schema
        self._special_tokens = special_tokens
        self._rules: list[str] = []
        self._size = 0
        is_open = schema.get("additionalProperties") and not schema.get("properties")
        has_unlisted = any(name not in schema.get("properties", ()) for name in schema.get("required", ()))
        if form.tags is None or is_open or has_unlisted or schema.keys() & _NEEDS_JSON:
            start = self._literal(form.before), self._json({"type": "object", **schema}), self._literal(form.after)
        else:
            before, after = form.before + form.around_tags[0], form.around_tags[1] + form.after
            start = self._literal(before), self._arguments(form.tags), self._literal(after)
        self.text = "\n".join([_HEAD, f"start: {' '.join(start)}", *self._rules])

    def _arguments(self, tags: Tags) -> str:
        """From the last to the first, what may follow: where an argument has been written, and where none has."""
        properties, required = self._schema.get("properties", {}), self._schema.get("required", ())
        after_one = after_none = '""'
        for key in reversed(sorted(properties) if tags.is_sorted else list(properties)):
            if properties[key] is False or properties[key] == {"allOf": [False]}:
                continue
            rest = f"{self._argument(key, tags)} {after_one}"
            is_optional = key not in required
            after_one = self._rule(f"{self._literal(tags.separator)} {rest}" + f" | {after_one}" * is_optional)
            after_none = self._rule(rest + f" | {after_none}" * is_optional)
        return after_none

    def _argument(self, key: str, tags: Tags) -> str:
        choices = schemas.property_alternatives(self._schema, key)
        opening, text_opening = (self._literal(tag.replace("{}", key)) for tag in (tags.opening, tags.text_opening))
        closing = self._literal(tags.closing)
        if schemas.is_free_text(choices):
            has_null = "null" in (schemas.types(choices) or ()) and tags.opening != tags.text_opening
            return self._rule(
                f"{text_opening} {self._text(tags.text_closing)}" + f' | {opening} "null" {closing}' * has_null
            )
        if words := schemas.words(choices):
            return self._rule(f"{text_opening} ({' | '.join(map(dumps, words))}) {self._literal(tags.text_closing)}")
        return self._rule(f"{opening} {self._json(self._property(key))} {closing}")

    def _property(self, key: str) -> Mapping[str, Any]:
        schema = self._schema["properties"][key]
        if not any("$ref" in part for part in schemas.objects_in(schema)):
            return {"allOf": [schema]}
        return _moved({"allOf": [schema], "$defs": {"tool": self._schema}}, "#/$defs/tool")

    def _text(self, closing: str) -> str:
        """Anything up to and including `closing`."""
        first, *others = self._pieces(closing)
        if not others:
            self._rules.append(f"r{len(self._rules)}[suffix={dumps(closing)}]: /(?s:.*)/")
            return f"r{len(self._rules) - 1}"
        ending = re.escape(first).replace("/", r"\/")
        return f"/(?s:.*){ending}/ {self._literal(''.join(others))}"

    def _json(self, schema: Mapping[str, Any]) -> str:
        return self._rule(f"%json {json.dumps({**schema, 'x-guidance': _OPTIONS})}")

    def _literal(self, text: str) -> str:
        pieces = enumerate(self._pieces(text))
        items = [f"<[{self._special_tokens[piece]}]>" if n % 2 else dumps(piece) for n, piece in pieces if piece]
        return " ".join(items) or '""'

    def _pieces(self, text: str) -> Sequence[str]:
        """Text, a special token, text, and so on."""
        present = sorted((token for token in self._special_tokens if token in text), key=len, reverse=True)
        return re.split(f"({'|'.join(map(re.escape, present))})", text) if present else [text]

    def _rule(self, body: str) -> str:
        self._size += len(body)
        if self._size > MAX_BYTES:
            raise InvalidValueError("its grammar is too large; make its schema smaller, or set strict to false")
        self._rules.append(f"r{len(self._rules)}: {body}")
        return f"r{len(self._rules) - 1}"
