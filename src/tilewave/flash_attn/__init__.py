"""FlashAttention 2's forward functions, under their own signatures and conventions.

Replace `from flash_attn import ...` with `from tilewave.flash_attn import ...`. Results are always deterministic.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from tilewave.errors import InvalidTypeError, InvalidValueError, UnsupportedError
from tilewave.flash_attn._rotary import rotated
from tilewave.ops.attention import attention, paged_attention, varlen_attention
from tilewave.ops.cache import write_kv

__all__ = [
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
]

_Window = tuple[int, int]


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: _Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """q [B, Sq, Hq, D], k and v [B, Sk, Hkv, D]. `return_attn_probs` adds the LSE [B, Hq, Sq] and an empty tensor."""
    options = _options(dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, return_attn_probs)
    return _with_probabilities(_attend(attention, q, k, v, (), options))


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: _Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
) -> Any:
    """Packed sequences; with `block_table`, k and v are pages. The LSE is [Hq, Tq]."""
    options = _options(dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, return_attn_probs)
    options["max_q_len"] = None if isinstance(max_seqlen_q, Tensor) else max_seqlen_q  # reading it would wait
    if block_table is None:
        result = _attend(_into_zeros(varlen_attention), q, k, v, (cu_seqlens_q, cu_seqlens_k), options)
    else:
        places = (block_table, _tensor("cu_seqlens_k", cu_seqlens_k, 1).diff(), cu_seqlens_q)
        result = _attend(_into_zeros(paged_attention), q, k, v, places, options)
    if return_attn_probs:
        result = result[0], result[1].masked_fill(torch.arange(len(q), device=q.device) >= cu_seqlens_q[-1], torch.inf)
    return _with_probabilities(result)


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: _Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """qkv [B, S, 3, H, D]."""
    q, k, v = _unpacked("qkv", qkv, 5)
    rest = (dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs)
    return flash_attn_func(q, k, v, *rest)


def flash_attn_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: _Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """kv [B, Sk, 2, Hkv, D]."""
    k, v = _unpacked("kv", kv, 5)
    rest = (dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs)
    return flash_attn_func(q, k, v, *rest)


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: _Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """qkv [T, 3, H, D]."""
    q, k, v = _unpacked("qkv", qkv, 4)
    rest = (dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs)
    return flash_attn_varlen_func(q, k, v, cu_seqlens, cu_seqlens, max_seqlen, max_seqlen, *rest)


def flash_attn_varlen_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: _Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """kv [Tk, 2, Hkv, D]."""
    k, v = _unpacked("kv", kv, 4)
    rest = (dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs)
    return flash_attn_varlen_func(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, *rest)


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: _Window = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """Rotate q and k, append k and v to the caches at `cache_seqlens`, and attend to the caches."""
    options = _options(0.0, softmax_scale, causal, window_size, softcap, alibi_slopes, return_softmax_lse)
    options |= {"kv_start": cache_leftpad, "num_splits": num_splits or None}
    (batch, queries, _, _), page_size = _tensor("q", q, 4).shape, _tensor("k_cache", k_cache, 4).shape[1]
    if (k is None) != (v is None) or (rotary_cos is None) != (rotary_sin is None):
        raise InvalidValueError("k and v come together or not at all, and so do rotary_cos and rotary_sin")
    if (k is not None and cache_seqlens is None) or (rotary_cos is not None and k is None):
        raise InvalidValueError("rotary_cos needs k and v, and they need cache_seqlens to say where they go")
    if block_table is not None and cache_batch_idx is not None:
        raise InvalidValueError("block_table and cache_batch_idx are both given; a paged cache takes only the first")

    # A cache with no pages is one whose sequences each have a single page.
    rows = torch.arange(batch, device=q.device) if cache_batch_idx is None else cache_batch_idx
    table = (
        _tensor("cache_batch_idx", rows, 1)[:, None] if block_table is None else _tensor("block_table", block_table, 2)
    )
    capacity, lengths = table.shape[1] * page_size, cache_seqlens
    if not isinstance(lengths, Tensor):
        lengths = torch.full((batch,), capacity if lengths is None else lengths, dtype=torch.int32, device=q.device)
    if lengths.shape != (batch,) or len(table) != batch:
        raise InvalidValueError(f"cache_seqlens, cache_batch_idx and block_table need a row for each of q's {batch}")

    if k is not None and v is not None:
        positions = lengths[:, None] + torch.arange(_tensor("k", k, 4).shape[1], device=q.device)
        if rotary_cos is not None and rotary_sin is not None:
            steps = torch.arange(queries if causal or options["window"] != (-1, -1) else 1, device=q.device)
            tables = _tensor("rotary_cos", rotary_cos, 2), _tensor("rotary_sin", rotary_sin, 2)
            q = rotated(q, lengths[:, None] + steps, *tables, rotary_interleaved)
            k = rotated(k, positions, *tables, rotary_interleaved)
        pages = table.gather(1, (positions // page_size).clamp(0, table.shape[1] - 1)).long()
        slots = torch.where((positions >= 0) & (positions < capacity), pages * page_size + positions % page_size, -1)
        write_kv(k.flatten(0, 1), _tensor("v", v, 4).flatten(0, 1), k_cache, v_cache, slots.flatten())
        lengths = lengths + k.shape[1]

    if block_table is None and cache_batch_idx is None:
        return _attend(attention, q, k_cache[:batch], v_cache[:batch], (), options | {"seq_lens": lengths})
    places = (table, lengths, torch.arange(batch + 1, device=q.device) * queries)
    result = _attend(paged_attention, q.flatten(0, 1), k_cache, v_cache, places, options | {"max_q_len": queries})
    if not return_softmax_lse:
        return result.unflatten(0, (batch, queries))
    return result[0].unflatten(0, (batch, queries)), result[1].unflatten(1, (batch, queries)).transpose(
        0, 1
    ).contiguous()


def _options(
    dropout_p: float, scale: float | None, causal: bool, window: _Window, softcap: float, slopes: Any, lse: bool
) -> dict[str, Any]:
    if dropout_p:
        raise UnsupportedError(f"dropout_p is {dropout_p}; tilewave is for inference, so it must be 0")
    edges = tuple(max(edge, -1) for edge in window) if isinstance(window, tuple | list) else window
    return {
        "scale": scale,
        "causal": causal,
        "window": edges,
        "softcap": softcap,
        "alibi_slopes": slopes,
        "return_lse": lse,
    }


def _attend(function: Any, q: Tensor, k: Tensor, v: Tensor, places: tuple[Tensor, ...], options: dict[str, Any]) -> Any:
    """Any head size is padded to fit. The LSE has its heads before its tokens, and is +inf where no key is seen."""
    size = q.shape[-1] if isinstance(q, Tensor) and q.ndim else 0
    if size % 8:
        q, k, v = (pad(tensor, (0, -size % 8)) for tensor in (q, k, v))
        options = options | {"scale": size**-0.5 if options["scale"] is None else options["scale"]}
    result = function(q, k, v, *places, **options)
    out = result[0] if options["return_lse"] else result
    out = out[..., :size] if size % 8 else out
    if not options["return_lse"]:
        return out
    return out, result[1].masked_fill(result[1] == -torch.inf, torch.inf).mT.contiguous()


def _into_zeros(function: Any) -> Any:
    """For packed queries, whose rows after the last sequence no kernel writes."""

    def attend(q: Tensor, k: Tensor, v: Tensor, *places: Tensor, **options: Any) -> Any:
        shape = *_tensor("q", q, 3).shape[:2], _tensor("v", v, 3 if function is varlen_attention else 4).shape[-1]
        return function(q, k, v, *places, out=q.new_zeros(shape), **options)

    return attend


def _with_probabilities(result: Any) -> Any:
    """FlashAttention returns probabilities only with dropout, and otherwise an empty tensor."""
    return (*result, result[0].new_empty(0)) if isinstance(result, tuple) else result


def _tensor(name: str, value: Any, axes: int) -> Tensor:
    if not isinstance(value, Tensor):
        raise InvalidTypeError(f"{name} is {type(value).__name__}; it must be a torch.Tensor")
    if value.ndim != axes:
        raise InvalidValueError(f"{name} has shape {list(value.shape)}; it must have {axes} axes")
    return value


def _unpacked(name: str, packed: Tensor, axes: int) -> tuple[Tensor, ...]:
    if _tensor(name, packed, axes).shape[-3] != len(name):
        raise InvalidValueError(
            f"{name} has shape {list(packed.shape)}; it must be [..., {len(name)}, heads, head_size]"
        )
    return packed.unbind(-3)
