"""What a JSON schema says about the values that a model writes."""

import json
from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import unquote

Schema = Mapping[str, Any]

_MOST_ALTERNATIVES = 256
_TYPE_NAMES = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}
PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}  # as templates write them
_STRING_LIMITS = {"pattern", "format", "minLength", "maxLength"}


def pointed_at(root: Any, reference: str) -> Any:
    """What a `$ref` within the same document names, or None."""
    if not reference.startswith("#/") and reference != "#":
        return None
    for step in reference.split("/")[1:]:
        key = unquote(step).replace("~1", "/").replace("~0", "~")
        if isinstance(root, list) and key.isdecimal() and len(key) < 9 and int(key) < len(root):
            root = root[int(key)]
        else:
            root = root.get(key) if isinstance(root, Mapping) else None
    return root


def alternatives(schema: Any, root: Schema) -> list[dict[str, Any]]:
    """Schemas with no `$ref`, `allOf`, `anyOf` or `oneOf` at their top, of which a value must fit one."""
    done: list[dict[str, Any]] = []
    pending: list[tuple[dict[str, Any], list[Any]]] = [({}, [schema])]  # what is known, and what it must also fit
    for _ in range(8 * _MOST_ALTERNATIVES):  # references may go round in a circle
        if not pending or len(pending) > _MOST_ALTERNATIVES:
            break
        known, also = pending.pop()
        if not also:
            done.append(known)
            continue
        part = dict(also[-1]) if isinstance(also[-1], Mapping) else {}
        also = also[:-1] + _listed(part.pop("allOf", None))
        if isinstance(reference := part.pop("$ref", None), str):
            also.append(pointed_at(root, reference))
        choices = _listed(part.pop("anyOf", None)) + _listed(part.pop("oneOf", None))
        merged = part | known
        if isinstance(part.get("properties"), Mapping) and isinstance(known.get("properties"), Mapping):
            merged["properties"] = {**part["properties"], **known["properties"]}
        pending += [(merged, [*also, choice]) for choice in reversed(choices)] if choices else [(merged, also)]
    return done + [known for known, _ in pending]


def property_alternatives(root: Schema, key: str, schema: Any = None) -> list[dict[str, Any]]:
    """Those of one property of an object, which is the root unless a `schema` is given."""
    found = []
    for holder in alternatives(root if schema is None else schema, root):
        properties = holder.get("properties")
        member = properties.get(key) if isinstance(properties, Mapping) else None
        if (member := holder.get("additionalProperties") if member is None else member) not in (None, False):
            found += alternatives(member, root)
    return found


def types(choices: list[dict[str, Any]]) -> set[str] | None:
    """None if any type will do."""
    found: set[str] = set()
    for choice in choices or [{}]:
        if (values := _values(choice)) is not None:
            found.update(map(_type_of, values))
        elif named := _listed(choice.get("type")) or ([choice["type"]] if "type" in choice else []):
            found.update(map(str, named), ["null"] if choice.get("nullable") else [])
        elif "properties" in choice or "items" in choice:
            found.add("object" if "properties" in choice else "array")
        elif choice.get("not") != {}:  # which is how zod writes that a value may be absent
            return None
    return found


def is_free_text(choices: list[dict[str, Any]]) -> bool:
    """Whether it is any string at all, or perhaps null."""
    has_limits = any(
        choice.keys() & _STRING_LIMITS or _values(choice) for choice in choices if choice.get("type") != "null"
    )
    return not has_limits and types(choices) in ({"string"}, {"string", "null"})


def words(choices: list[dict[str, Any]]) -> list[str] | None:
    """The strings that it may be, if it is nothing but a list of those."""
    listed = [_values(choice) for choice in choices]
    return (
        [word for values in listed for word in values or ()] if all(listed) and types(choices) == {"string"} else None
    )


def typed(text: str, choices: list[dict[str, Any]]) -> str:
    """JSON for a value that was written with no quotes, even if it is a string. A number keeps its digits."""
    as_string, allowed = json.dumps(text, ensure_ascii=False), types(choices)
    if any(text in (_values(choice) or ()) for choice in choices):
        return as_string
    written = text.strip() if allowed and "string" not in allowed else text
    written = PYTHON_WORDS.get(written, written) if allowed else written
    try:
        value = json.loads(written, parse_int=lambda _: 0, parse_float=lambda _: 0.0, parse_constant=refuse_constant)
    except (ValueError, RecursionError):
        return as_string
    kind = _type_of(value)
    if allowed and "string" not in allowed:
        return written
    fits = allowed is None or kind in allowed or (kind == "integer" and "number" in allowed)
    return written if fits and kind != "string" and written == written.strip() else as_string


def refuse_constant(name: str) -> None:
    raise ValueError(f"JSON has no {name}")


def has_sets(schema: Any) -> bool:
    return any(part.get("uniqueItems") is True for part in objects_in(schema))


def nested(value: Any) -> Iterator[tuple[Any, int]]:
    """Every object and array in it, with its depth."""
    pending = [(value, 1)]
    while pending:
        value, depth = pending.pop()
        if isinstance(value, Mapping | list):
            yield value, depth
            pending += ((member, depth + 1) for member in (value if isinstance(value, list) else value.values()))


def objects_in(value: Any) -> Iterator[Mapping[str, Any]]:
    return (part for part, _ in nested(value) if isinstance(part, Mapping))


def without_repeats(text: str, root: Schema) -> str:
    """The same JSON, with each item once in the arrays that are sets."""

    def cleaned(value: Any, choices: list[dict[str, Any]]) -> Any:
        if isinstance(value, dict):
            return {
                key: cleaned(member, property_alternatives(root, key, {"anyOf": choices}))
                for key, member in value.items()
            }
        if not isinstance(value, list):
            return value
        of_items = alternatives({"anyOf": [choice["items"] for choice in choices if "items" in choice]}, root)
        items = [cleaned(item, of_items) for item in value]
        if any(choice.get("uniqueItems") is True for choice in choices):
            items = list({json.dumps(item, sort_keys=True): item for item in items}.values())
        return items

    if not has_sets(root):
        return text
    try:
        value = json.loads(text)
        unique = cleaned(value, alternatives(root, root))
    except (ValueError, RecursionError):  # it was cut short
        return text
    return text if unique == value else json.dumps(unique, ensure_ascii=False)


def _values(choice: Mapping[str, Any]) -> list[Any] | None:
    return [choice["const"]] if "const" in choice else choice["enum"] if isinstance(choice.get("enum"), list) else None


def _type_of(value: Any) -> str:
    return _TYPE_NAMES.get(type(value), "null")


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list) else []
