"""Checks a JSON schema's size, and takes out what decoding cannot enforce."""

import json
import re
from collections.abc import Mapping
from typing import Any

from tilewave.chat.schemas import nested, pointed_at
from tilewave.errors import InvalidTypeError, InvalidValueError

MAX_BYTES = 2**16
MAX_DEPTH = 64  # of JSON's objects and arrays
MAX_PATTERN = 2048  # characters
MAX_DEPTH_THROUGH_REFERENCES = 768  # llguidance follows them by recursion, and would overflow its stack

_UNENFORCEABLE = {
    *("uniqueItems", "contains", "minContains", "maxContains", "unevaluatedItems", "not", "if", "then", "else"),
    *("propertyNames", "dependencies", "dependentRequired", "dependentSchemas", "unevaluatedProperties"),
}
_SAYING_NOTHING: dict[str, tuple[Any, ...]] = {"uniqueItems": (False,), "propertyNames": (True, {}, {"type": "string"})}
_FORMATS = ("date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri")
_NOT_REGULAR = re.compile(r"(?<!\\)(?:\\\\)*(?:\(\?<?[=!]|\\[bB1-9])")  # lookarounds, word boundaries, backreferences
_HOLDS_ONE = ("items", "additionalItems", "additionalProperties")
_HOLDS_A_LIST = ("items", "prefixItems", "allOf", "anyOf", "oneOf")
_HOLDS_BY_NAME = ("properties", "patternProperties", "$defs", "definitions")


def enforceable(schema: Any) -> tuple[dict[str, Any], set[str]]:
    """A schema that llguidance takes, and the keywords that it no longer obeys in full."""
    if not isinstance(schema, Mapping):
        raise InvalidTypeError(f"json_schema is {type(schema).__name__}; it must be a dict")
    try:
        text = json.dumps(dict(schema), ensure_ascii=False, separators=(",", ":"))
        if (size := len(text.encode())) > MAX_BYTES:
            raise ValueError(f"it has {size} bytes, and the limit is {MAX_BYTES}")
        root, dropped = json.loads(text), set[str]()
        _check_depth(root)
        _relax(root, dropped)
    except (TypeError, ValueError, RecursionError) as error:
        raise unusable(error) from None
    return root, dropped


def unusable(cause: object) -> InvalidValueError:
    return InvalidValueError(f"the JSON schema cannot be used: {cause}")


def _check_depth(root: dict[str, Any]) -> None:
    def references(value: Any) -> list[tuple[str, int]]:
        holders = ((part.get("$ref"), depth) for part, depth in nested(value) if isinstance(part, dict))
        return [(target, depth) for target, depth in holders if isinstance(target, str)]

    if max(depth for _, depth in nested(root)) > MAX_DEPTH:
        raise ValueError(f"it is nested more than {MAX_DEPTH} deep")
    total = 0  # as if one chain passed through all that is referred to
    for target in {target for target, _ in references(root)}:
        referred = pointed_at(root, target)
        total += MAX_DEPTH if referred is None else max((depth for _, depth in references(referred)), default=0)
        if total > MAX_DEPTH_THROUGH_REFERENCES:
            raise ValueError(f"through its references it may be nested more than {MAX_DEPTH_THROUGH_REFERENCES} deep")


def _relax(schema: Any, dropped: set[str]) -> None:
    if not isinstance(schema, dict):
        return
    schema.pop("x-guidance", None)
    if schema.get("format") not in _FORMATS:  # any other only describes a value
        schema.pop("format", None)
    if schema.get("not") in ({}, True):  # zod's `never` and `undefined`
        schema.clear()
        schema["allOf"] = [False]
    for keyword in _UNENFORCEABLE & schema.keys():
        if schema.pop(keyword) not in _SAYING_NOTHING.get(keyword, ()):
            dropped.add("uniqueItems with minItems" if _needs_distinct_items(keyword, schema) else keyword)
    if schema.keys() & {"minProperties", "maxProperties"} and _has_optional_properties(schema):
        dropped.update(name for name in ("minProperties", "maxProperties") if schema.pop(name, None) is not None)
    for pattern in [schema.get("pattern", ""), *_members(schema, "patternProperties", dict)]:
        if len(str(pattern)) > MAX_PATTERN:
            raise ValueError(f"a pattern has more than {MAX_PATTERN} characters")
    if _NOT_REGULAR.search(str(schema.get("pattern"))):
        del schema["pattern"]
        dropped.add("pattern")
    if "oneOf" in schema and "anyOf" not in schema:
        schema["anyOf"] = schema.pop("oneOf")
        dropped.update([] if "discriminator" in schema or _are_disjoint(schema["anyOf"]) else ["oneOf"])
    inner = [schema.get(keyword) for keyword in _HOLDS_ONE]
    inner += [member for keyword in _HOLDS_A_LIST for member in _members(schema, keyword, list)]
    inner += [member for keyword in _HOLDS_BY_NAME for member in _members(schema, keyword, dict).values()]
    for member in inner:
        _relax(member, dropped)


def _members(schema: Any, keyword: str, kind: type) -> Any:
    return schema[keyword] if isinstance(schema, dict) and isinstance(schema.get(keyword), kind) else kind()


def _needs_distinct_items(keyword: str, schema: dict[str, Any]) -> bool:
    return keyword == "uniqueItems" and schema.get("minItems", 0) > 1


def _has_optional_properties(schema: dict[str, Any]) -> bool:
    return any(name not in _members(schema, "required", list) for name in _members(schema, "properties", dict))


def _are_disjoint(choices: list[Any]) -> bool:
    """By their types, by their constants, or by a constant that each has under the same required name."""

    def differ(values: list[Any]) -> bool:
        return None not in values and len({json.dumps(value) for value in values}) == len(values)

    def tag(choice: Any, name: str) -> Any:
        member = _members(_members(choice, "properties", dict), name, dict)
        return member.get("const") if name in _members(choice, "required", list) else None

    if not choices or not all(isinstance(choice, dict) for choice in choices):
        return False
    types = [_members(choice, "type", str).replace("integer", "number") or None for choice in choices]
    tags = ([tag(choice, name) for choice in choices] for name in _members(choices[0], "properties", dict))
    return differ(types) or differ([choice.get("const") for choice in choices]) or any(map(differ, tags))
