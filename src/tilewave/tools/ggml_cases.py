"""Turns the lines that llama.cpp's test-backend-ops prints into cases."""

import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch

from tilewave.errors import InvalidValueError, TilewaveError, UnsupportedError
from tilewave.formats.table import CACHE_FORMATS, named
from tilewave.ops.attention.cases import AttentionCase
from tilewave.ops.case import Case
from tilewave.ops.rope.cases import RopeCase
from tilewave.ops.rope.spec import MODES, Rope
from tilewave.runtime.arguments import integer
from tilewave.tools import files

OPS = {"ROPE": "rope", "FLASH_ATTN_EXT": "attention"}
MAX_CHARACTERS = 2**24
MAX_ELEMENTS = 2**29  # in one tensor of a case, which the reference holds in float64

_CALL = re.compile(rf"\b({'|'.join(OPS)})\(([^()]*)(\)?)")
_FIELD = re.compile(r"(\w+)=(\[\d+(?:,\d+)*\]|[\w.+-]+)(?:,|$)")
_TYPES = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}


class Listed(NamedTuple):
    name: str
    op: str
    case: Case | str  # or the reason why it is not supported


def read(path: Path) -> list[Listed]:
    """Whatever surrounds a case, such as its verdict, is ignored."""
    text = files.read(path, MAX_CHARACTERS)
    if not (listed := list(_cases(path, text))):
        raise InvalidValueError(f"{path} holds no case; it needs test-backend-ops' ROPE(...) or FLASH_ATTN_EXT(...)")
    return listed


def _cases(path: Path, text: str) -> Iterator[Listed]:
    for call in _CALL.finditer(text):
        op, body = call[1], "".join(call[2].split())
        case: Case | str
        try:
            fields = _fields(body if call[3] else "")
            case = _rope(fields) if op == "ROPE" else _attention(fields)
            if unknown := [f"{key}={value}" for key, value in fields.items() if value]:
                case = f"tilewave does not know {', '.join(unknown)}"
        except UnsupportedError as error:
            case = str(error)
        except (KeyError, TypeError, ValueError, TilewaveError) as error:
            line = text.count("\n", 0, call.start()) + 1
            cause = f"it lacks {error}" if isinstance(error, KeyError) else error
            raise InvalidValueError(f"the {op} case on line {line} of {path} cannot be read: {cause}") from None
        yield Listed(f"{op}({body})", OPS[op], case)


def _fields(body: str) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    position = 0
    while not fields or position < len(body):
        if not (found := _FIELD.match(body, position)):
            raise ValueError("it must be whole, as name=value pairs between parentheses")
        fields[found[1]], position = _value(found[2]), found.end()
    return fields


def _value(text: str) -> Any:
    if text.startswith("["):
        return [int(item) for item in text[1:-1].split(",")]
    if re.fullmatch(r"-?\d+(\.\d*)?", text):
        return float(text) if "." in text else int(text)
    return text


def _take(fields: dict[str, Any], name: str, older_name: str) -> Any:
    return fields.pop(older_name if older_name in fields and name not in fields else name)


def _sizes(**sizes: Any) -> list[int]:
    return [integer(name, size, least=1) for name, size in sizes.items()]


def _limit(*counts: int) -> None:
    if max(counts) > MAX_ELEMENTS:
        raise UnsupportedError(f"it needs a tensor of {max(counts)} elements, and check takes {MAX_ELEMENTS}")


def _dtype(name: str) -> torch.dtype:
    if name not in _TYPES:
        raise UnsupportedError(f"tilewave has no type {name} here")
    return _TYPES[name]


def _rope(fields: dict[str, Any]) -> RopeCase:
    shape = tuple(integer("ne_a", size, least=1) for size in reversed(_take(fields, "ne_a", "ne")))
    dims, positions = _sizes(n_dims=fields.pop("n_dims"), n_ctx=fields.pop("n_ctx"))
    number, view = fields.pop("mode"), bool(fields.pop("v", 0))
    if len(shape) != 4 or dims > shape[-1]:
        raise ValueError("ne_a must hold four sizes, the first no less than n_dims")
    if (mode := next((name for name in MODES if MODES[name] == number), None)) is None:
        raise UnsupportedError(f"tilewave has no mode {number}")
    _limit(math.prod(shape) * (24 if view else 1))
    sections = {"mrope": [dims // 3] * 3, "imrope": [dims // 3] * 3, "vision": [dims // 4] * 2}.get(mode)
    spec = Rope(
        dims // 2 if mode == "vision" else dims,
        mode=mode,
        freq_scale=fields.pop("fs", 1.0),
        ext_factor=fields.pop("ef", 0.0),
        attn_factor=fields.pop("af", 1.0),
        beta_fast=1.0,
        freq_factors=[1 + math.sin(pair) / 10 for pair in range(min(dims // 2, 2048))] if fields.pop("ff", 0) else None,
        sections=sections,
    )
    return RopeCase(shape, spec, _dtype(fields.pop("type")), positions, view, bool(fields.pop("inplace", 0)))


def _attention(fields: dict[str, Any]) -> AttentionCase:
    hsk = _take(fields, "hsk", "hs")
    ratio, batch = fields.pop("nr23", None) or (fields.pop("nr", 1), 1)
    size, value_size, kv_heads, keys, queries, ratio, batch = _sizes(
        hsk=hsk, hsv=fields.pop("hsv", hsk), nh=fields.pop("nh"), kv=fields.pop("kv"), nb=fields.pop("nb"),
        nr=ratio, nr23=batch,
    )  # fmt: skip
    both = fields.pop("type_KV", "f16")
    types = {side: fields.pop(f"type_{side.upper()}", both) for side in "kv"}
    floats = {_dtype(name) for name in types.values() if name not in CACHE_FORMATS} or {torch.float16}
    if len(floats) > 1:
        raise UnsupportedError("tilewave needs K and V of one floating-point type, or quantized")
    _limit(batch * kv_heads * max(keys, queries * ratio) * max(size, value_size), batch * queries * keys, batch << 16)
    k_format, v_format = (name if name in CACHE_FORMATS else "" for name in types.values())
    if (k_format and size % named(k_format).block) or (v_format and value_size % named(v_format).block):
        raise UnsupportedError("a quantized head must be whole blocks")
    for ignored in ("prec", "kv_view"):  # sums are always float32, and any strides are the same code
        fields.pop(ignored, None)
    return AttentionCase(
        "dense",
        ((queries, keys),) * batch,
        heads=kv_heads * ratio,
        kv_heads=kv_heads,
        size=size,
        value_size=value_size,
        dtype=floats.pop(),
        formats=(k_format, v_format),
        latent=bool(fields.pop("v_is_view_of_k", 0)),
        heads_first=fields.pop("permute", [0, 1, 2, 3]) == [0, 1, 2, 3],
        causal=False,
        softcap=float(fields.pop("logit_softcap", 0.0)),
        mask="additive" if fields.pop("mask", 0) else "",
        alibi=bool(fields.pop("max_bias", 0.0)),
        sinks=bool(fields.pop("sinks", 0)),
    )
