"""What the fields of a case of test-backend-ops mean. Each function takes out the fields that it knows."""

import math
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import torch

from tilewave.errors import UnsupportedError
from tilewave.formats.table import CACHE_FORMATS, FORMATS, named
from tilewave.ops.attention.cases import AttentionCase
from tilewave.ops.case import Case
from tilewave.ops.experts.cases import ExpertCase
from tilewave.ops.linear.cases import LinearCase
from tilewave.ops.recurrent.cases import RecurrenceCase
from tilewave.ops.recurrent.problem import DELTA
from tilewave.ops.rope.cases import RopeCase
from tilewave.ops.rope.spec import MODES, Rope
from tilewave.runtime.arguments import integer

MAX_ELEMENTS = 2**29  # in one tensor of a case, which the reference holds in float64

_TYPES = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}
_WEIGHT_FORMATS = {format.name for format in FORMATS.values() if format.fused} | {"f8_e4m3"}
_UNPERMUTED = [0, 1, 2, 3]


def _take(fields: dict[str, Any], name: str, older_name: str) -> Any:
    return fields.pop(older_name if older_name in fields and name not in fields else name)


def _sizes(**sizes: Any) -> list[int]:
    return [integer(name, size, least=1) for name, size in sizes.items()]


def _drop(fields: dict[str, Any], *names: str) -> None:
    for name in names:
        fields.pop(name, None)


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
    number, view, skipped = fields.pop("mode"), fields.pop("v", 0), integer("n_offs", fields.pop("n_offs", 0), least=0)
    if len(shape) != 4 or skipped + dims > shape[-1]:
        raise ValueError("ne_a must hold four sizes, the first no less than n_offs + n_dims")
    if (mode := next((name for name in MODES if MODES[name] == number), None)) is None:
        raise UnsupportedError(f"tilewave has no mode {number}")
    _limit(math.prod(shape) * (36 if view or skipped else 1))
    sections = {"mrope": [dims // 3] * 3, "imrope": [dims // 3] * 3, "vision": [dims // 4] * 2}.get(mode)
    spec = Rope(
        dims // 2 if mode == "vision" else dims,
        mode=mode,
        freq_scale=fields.pop("fs", 1.0),
        ext_factor=fields.pop("ef", 0.0),
        attn_factor=fields.pop("af", 1.0),
        base=fields.pop("freq_base", 10000.0),
        beta_fast=fields.pop("beta_fast", 1.0),
        original_context=fields.pop("n_ctx_orig", 0),
        round_ramp=bool(fields.pop("truncate", 1)),
        freq_factors=[1 + math.sin(pair) / 10 for pair in range(min(dims // 2, 2048))] if fields.pop("ff", 0) else None,
        sections=sections,
    )
    return RopeCase(
        (*shape[:-1], shape[-1] - skipped),
        spec,
        _dtype(fields.pop("type")),
        positions,
        view=bool(view or skipped),
        in_place=bool(fields.pop("inplace", 0)),
        offset=skipped + shape[-1] * (view == 2),
    )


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
    mask_heads = kv_heads * ratio if integer("mask_heads", fields.pop("mask_heads", 1), least=1) > 1 else 1
    _limit(batch * mask_heads * queries * keys)
    # Sums are always float32, any strides are the same code, and n_kv_max only hints that the mask is sparse.
    _drop(fields, "prec", "kv_view", "q_head_padding", "n_kv_max")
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
        heads_first=fields.pop("permute", _UNPERMUTED) == _UNPERMUTED,
        causal=False,
        softcap=float(fields.pop("logit_softcap", 0.0)),
        mask="additive" if fields.pop("mask", 0) else "",
        mask_heads=mask_heads,
        alibi=bool(fields.pop("max_bias", 0.0)),
        sinks=bool(fields.pop("sinks", 0)),
    )


def _matmul(fields: dict[str, Any]) -> tuple[str, torch.dtype, list[int]]:
    """The weights' format, the activations' type, and the counts of rows, outputs and inputs."""
    format, sizes = fields.pop("type_a"), _sizes(n=fields.pop("n"), m=fields.pop("m"), k=fields.pop("k"))
    dtype = _dtype(fields.pop("type_b"))
    if format not in _WEIGHT_FORMATS:
        return format, _dtype(format), sizes
    if sizes[2] % named(format).block:
        raise UnsupportedError("a quantized row must be whole blocks")
    return format, torch.float16 if dtype == torch.float32 else dtype, sizes  # as a model runs, in ggml too


def _linear(fields: dict[str, Any]) -> LinearCase:
    format, dtype, (rows, outputs, inputs) = _matmul(fields)
    rows *= math.prod(integer("nr", count, least=1) for count in fields.pop("nr", [1, 1]))
    if fields.pop("bs", [1, 1]) != [1, 1] or fields.pop("per", _UNPERMUTED) != _UNPERMUTED:
        raise UnsupportedError("tilewave's linear takes one matrix of weights, in the order of its rows")
    _limit(outputs * inputs, rows * max(outputs, inputs))
    _drop(fields, "o", "weights")  # how often it is run, and which buffer holds it
    return LinearCase(format, rows, outputs, inputs, dtype)


def _experts(fields: dict[str, Any]) -> ExpertCase:
    format, dtype, (tokens, outputs, inputs) = _matmul(fields)
    experts = integer("n_mats", fields.pop("n_mats"), least=1)
    chosen = integer("n_used", fields.pop("n_used"), least=1, most=experts)
    _limit(experts * outputs * inputs, tokens * max(experts, chosen * outputs, chosen * inputs))
    _drop(fields, "ids_offset")
    routing: Literal["wild", "even"] = "wild" if fields.pop("skip", 0) else "even"
    own_inputs = not fields.pop("b")
    return ExpertCase(format, tokens, experts, chosen, outputs, inputs, dtype, routing, own_inputs, bias=False)


def _delta_rule(fields: dict[str, Any]) -> RecurrenceCase:
    names = ("n_seqs", "n_seq_tokens", "head_count", "head_size")
    batch, tokens, heads, size, repeat = _sizes(**{n: fields.pop(n) for n in names}, v_repeat=fields.pop("v_repeat", 1))
    if fields.pop("kda", 0):
        raise UnsupportedError("tilewave's delta rule has one decay a head, not one a channel")
    if fields.pop("K", 1) != 1:
        raise UnsupportedError("tilewave's delta rule returns only the last state")
    _limit(batch * heads * repeat * size * max(tokens, size))
    _drop(fields, "correlated", "g_min")  # they shape ggml's random inputs
    layouts = [fields.pop(name, 0) for name in ("permuted", "permuted_k", "padded_q", "padded_v")]
    shape, dtype = (batch, tokens, heads, size), _dtype(fields.pop("type"))
    return RecurrenceCase(DELTA, shape, dtype, strided=any(layouts), values=(heads * repeat, size))


class Op(NamedTuple):
    name: str  # tilewave's
    case: Callable[[dict[str, Any]], Case]


OPS = {
    "ROPE": Op("rope", _rope),
    "FLASH_ATTN_EXT": Op("attention", _attention),
    "MUL_MAT": Op("linear", _linear),
    "MUL_MAT_ID": Op("expert_linear", _experts),
    "GATED_DELTA_NET": Op(DELTA, _delta_rule),
}
