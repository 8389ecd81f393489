"""Reads the cases that llama.cpp's test-backend-ops prints, as lines or as CSV."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from tilewave.errors import InvalidValueError, TilewaveError, UnsupportedError
from tilewave.ops.case import Case
from tilewave.tools import files
from tilewave.tools.ggml_ops import OPS

MAX_CHARACTERS = 2**24

_IN_A_LINE = r"\((?P<wrapped>[^()]*)(?P<closed>\))?"
_IN_A_ROW = r""""?[,;\t]"?(?P<cell>\w+=[^";\t\n]*)(?P<ended>[";\t])?"""  # also as a spreadsheet saves it
_CALL = re.compile(rf"\b({'|'.join(OPS)})(?:{_IN_A_LINE}|{_IN_A_ROW})")
_FIELD = re.compile(r"(\w+)=(\[\d+(?:,\d+)*\]|[\w.+-]+)(?:,|$)")


class Listed(NamedTuple):
    name: str
    op: str
    case: Case | str  # or the reason why it is not supported


def read(path: Path) -> list[Listed]:
    """Whatever surrounds a case, such as its verdict, is ignored."""
    text = files.read(path, MAX_CHARACTERS)
    if not (listed := list(_cases(path, text))):
        raise InvalidValueError(f"{path} holds no case; it needs test-backend-ops' {', '.join(OPS)}")
    return listed


def _cases(path: Path, text: str) -> Iterator[Listed]:
    for call in _CALL.finditer(text):
        op, body = call[1], "".join((call["wrapped"] or call["cell"] or "").split())
        case: Case | str
        try:
            fields = _fields(body if call["closed"] or call["ended"] else "")
            case = OPS[op].case(fields)
            if unknown := [f"{key}={value}" for key, value in fields.items() if value]:
                case = f"tilewave does not know {', '.join(unknown)}"
        except UnsupportedError as error:
            case = str(error)
        except (KeyError, TypeError, ValueError, TilewaveError) as error:
            line = text.count("\n", 0, call.start()) + 1
            cause = f"it lacks {error}" if isinstance(error, KeyError) else error
            raise InvalidValueError(f"the {op} case on line {line} of {path} cannot be read: {cause}") from None
        yield Listed(f"{op}({body})", OPS[op].name, case)


def _fields(body: str) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    position = 0
    while not fields or position < len(body):
        if not (found := _FIELD.match(body, position)):
            raise ValueError("it must be whole, as name=value pairs between parentheses or in one cell")
        fields[found[1]], position = _value(found[2]), found.end()
    return fields


def _value(text: str) -> Any:
    if text.startswith("["):
        return [int(item) for item in text[1:-1].split(",")]
    if re.fullmatch(r"-?\d+(\.\d*)?", text):
        return float(text) if "." in text else int(text)
    return text
