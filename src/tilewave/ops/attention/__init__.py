"""The public attention calls. docs/api.md describes the options that they share."""

from typing import Any, Literal, TypedDict, Unpack, overload

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from tilewave.formats.qtensor import QTensor, Stored, planes_of, unwrapped
from tilewave.ops.attention import eager
from tilewave.ops.attention.problem import SCHEDULE, Layout, Settings, check, check_values
from tilewave.runtime.aliasing import apart_from
from tilewave.runtime.arguments import tensor_or_number
from tilewave.runtime.backends import Backend, Gluon, Llvm, Torch, Triton
from tilewave.runtime.dispatch import Op
from tilewave.runtime.library import Compiled
from tilewave.runtime.tensor_spec import Tensors

_BACKENDS: list[Backend] = [
    Gluon(f"{__name__}.hopper"),
    Triton(f"{__name__}.portable"),
    Llvm(f"{__name__}.cpu"),
    Torch(eager.run),
]
_ATTENTION = Op("attention", check, _BACKENDS, check_values, any_length=True)

Result = Tensor | tuple[Tensor, Tensor]  # out, or with `return_lse` (out, lse)


class Options(TypedDict, total=False):
    """The keywords that all three calls take."""

    causal: bool
    scale: float | None
    window: tuple[int, int]
    q_start: Tensor | None
    kv_start: Tensor | None
    k_scale: float | Tensor
    v_scale: float | Tensor
    softcap: float
    alibi_slopes: Tensor | None
    sinks: Tensor | None
    num_splits: int | None
    batch_invariant: bool
    out: Tensor | None
    backend: str | None


@overload
def attention(
    q: Tensor, k: Stored, v: Stored, *, mask: Tensor | None = ..., seq_lens: Tensor | None = ...,
    return_lse: Literal[False] = ..., **options: Unpack[Options],
) -> Tensor: ...  # fmt: skip
@overload
def attention(
    q: Tensor, k: Stored, v: Stored, *, mask: Tensor | None = ..., seq_lens: Tensor | None = ...,
    return_lse: Literal[True], **options: Unpack[Options],
) -> tuple[Tensor, Tensor]: ...  # fmt: skip
@overload
def attention(
    q: Tensor, k: Stored, v: Stored, *, mask: Tensor | None = ..., seq_lens: Tensor | None = ...,
    return_lse: bool, **options: Unpack[Options],
) -> Result: ...  # fmt: skip
def attention(
    q: Tensor,
    k: Stored,
    v: Stored,
    *,
    causal: bool = False,
    mask: Tensor | None = None,
    seq_lens: Tensor | None = None,
    scale: float | None = None,
    window: tuple[int, int] = (-1, -1),
    q_start: Tensor | None = None,
    kv_start: Tensor | None = None,
    k_scale: float | Tensor = 1.0,
    v_scale: float | Tensor = 1.0,
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    return_lse: bool = False,
    num_splits: int | None = None,
    batch_invariant: bool = False,
    out: Tensor | None = None,
    backend: str | None = None,
) -> Result:
    """Attention over a dense batch: q [B, Sq, Hq, D], k [B, Sk, Hkv, D], v [B, Sk, Hkv, Dv] -> [B, Sq, Hq, Dv].

    `mask` is boolean (True is visible) or additive, and broadcasts to [B, Hq, Sq, Sk]. `seq_lens` [B] gives each
    sequence its own Sk. With `return_lse` the result is (out, lse).
    """
    tensors = {"q": q, "k": unwrapped(k), "v": unwrapped(v)}
    if mask is not None:
        tensors["mask"] = mask
    if seq_lens is not None:
        tensors["seq_lens"] = seq_lens
    return _attend(
        "dense", tensors, causal, None, scale, window, q_start, kv_start, k_scale, v_scale, softcap,
        alibi_slopes, sinks, return_lse, num_splits, batch_invariant, out, backend,
    )  # fmt: skip


@overload
def varlen_attention(
    q: Tensor, k: Stored, v: Stored, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor,
    *, max_q_len: int | None = ..., tree_mask: Tensor | None = ...,
    return_lse: Literal[False] = ..., **options: Unpack[Options],
) -> Tensor: ...  # fmt: skip
@overload
def varlen_attention(
    q: Tensor, k: Stored, v: Stored, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor,
    *, max_q_len: int | None = ..., tree_mask: Tensor | None = ...,
    return_lse: Literal[True], **options: Unpack[Options],
) -> tuple[Tensor, Tensor]: ...  # fmt: skip
@overload
def varlen_attention(
    q: Tensor, k: Stored, v: Stored, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor,
    *, max_q_len: int | None = ..., tree_mask: Tensor | None = ...,
    return_lse: bool, **options: Unpack[Options],
) -> Result: ...  # fmt: skip
def varlen_attention(
    q: Tensor,
    k: Stored,
    v: Stored,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    *,
    max_q_len: int | None = None,
    tree_mask: Tensor | None = None,
    causal: bool = False,
    scale: float | None = None,
    window: tuple[int, int] = (-1, -1),
    q_start: Tensor | None = None,
    kv_start: Tensor | None = None,
    k_scale: float | Tensor = 1.0,
    v_scale: float | Tensor = 1.0,
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    return_lse: bool = False,
    num_splits: int | None = None,
    batch_invariant: bool = False,
    out: Tensor | None = None,
    backend: str | None = None,
) -> Result:
    """Attention over packed sequences: q [Tq, Hq, D], k [Tk, Hkv, D], v [Tk, Hkv, Dv] -> [Tq, Hq, Dv].

    Sequence b owns the tokens from `cu_seqlens[b]` up to `cu_seqlens[b + 1]`.
    """
    tensors = {"q": q, "k": unwrapped(k), "v": unwrapped(v), "cu_seqlens_q": cu_seqlens_q}
    tensors["cu_seqlens_k"] = cu_seqlens_k
    if tree_mask is not None:
        tensors["tree_mask"] = tree_mask
    return _attend(
        "varlen", tensors, causal, max_q_len, scale, window, q_start, kv_start, k_scale, v_scale, softcap,
        alibi_slopes, sinks, return_lse, num_splits, batch_invariant, out, backend,
    )  # fmt: skip


@overload
def paged_attention(
    q: Tensor, k_cache: Stored, v_cache: Stored, block_table: Tensor, seq_lens: Tensor,
    cu_seqlens_q: Tensor | None = ..., *, max_q_len: int | None = ..., tree_mask: Tensor | None = ...,
    return_lse: Literal[False] = ..., **options: Unpack[Options],
) -> Tensor: ...  # fmt: skip
@overload
def paged_attention(
    q: Tensor, k_cache: Stored, v_cache: Stored, block_table: Tensor, seq_lens: Tensor,
    cu_seqlens_q: Tensor | None = ..., *, max_q_len: int | None = ..., tree_mask: Tensor | None = ...,
    return_lse: Literal[True], **options: Unpack[Options],
) -> tuple[Tensor, Tensor]: ...  # fmt: skip
@overload
def paged_attention(
    q: Tensor, k_cache: Stored, v_cache: Stored, block_table: Tensor, seq_lens: Tensor,
    cu_seqlens_q: Tensor | None = ..., *, max_q_len: int | None = ..., tree_mask: Tensor | None = ...,
    return_lse: bool, **options: Unpack[Options],
) -> Result: ...  # fmt: skip
def paged_attention(
    q: Tensor,
    k_cache: Stored,
    v_cache: Stored,
    block_table: Tensor,
    seq_lens: Tensor,
    cu_seqlens_q: Tensor | None = None,
    *,
    max_q_len: int | None = None,
    tree_mask: Tensor | None = None,
    causal: bool = True,
    scale: float | None = None,
    window: tuple[int, int] = (-1, -1),
    q_start: Tensor | None = None,
    kv_start: Tensor | None = None,
    k_scale: float | Tensor = 1.0,
    v_scale: float | Tensor = 1.0,
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    return_lse: bool = False,
    num_splits: int | None = None,
    batch_invariant: bool = False,
    out: Tensor | None = None,
    backend: str | None = None,
) -> Result:
    """Attention over a paged cache: q [Tq, Hq, D], caches [pages, page_size, Hkv, D or Dv] -> [Tq, Hq, Dv].

    `block_table` [B, max_pages] lists each sequence's pages, and `seq_lens` [B] counts its new tokens too. Without
    `cu_seqlens_q` each sequence has one query. One call may mix prefill, decode and empty sequences.
    `tree_mask` [Tq, n] says which of its sequence's first n new tokens each query sees.
    """
    tensors = {"q": q, "k_cache": unwrapped(k_cache), "v_cache": unwrapped(v_cache)}
    tensors |= {"block_table": block_table, "seq_lens": seq_lens}
    if cu_seqlens_q is not None:
        tensors["cu_seqlens_q"] = cu_seqlens_q
    if tree_mask is not None:
        tensors["tree_mask"] = tree_mask
    return _attend(
        "paged", tensors, causal, max_q_len, scale, window, q_start, kv_start, k_scale, v_scale, softcap,
        alibi_slopes, sinks, return_lse, num_splits, batch_invariant, out, backend,
    )  # fmt: skip


def layer_attention(
    q: Tensor,
    k_cache: Stored,
    v_cache: Stored,
    block_table: Tensor,
    seq_lens: Tensor,
    cu_seqlens_q: Tensor | None,
    *,
    max_q_len: int,
    window: tuple[int, int],
    scale: float | None,
    sinks: Tensor | None,
    schedule: Tensors,
) -> Tensor:
    """`paged_attention` for a step's layers of one kind. The first fills `schedule`, and the others read it."""
    tensors = {"q": q, "k_cache": unwrapped(k_cache), "v_cache": unwrapped(v_cache), **schedule}
    tensors |= {"block_table": block_table, "seq_lens": seq_lens}
    if cu_seqlens_q is not None:
        tensors["cu_seqlens_q"] = cu_seqlens_q
    if sinks is not None:
        tensors["sinks"] = sinks
    latent = _same_start(tensors["k_cache"], tensors["v_cache"])
    settings = Settings("paged", True, max_q_len, scale, window, v_starts_at_k=latent, shares_schedule=True)
    results = _ATTENTION(tensors, settings, None)
    schedule |= {name: results[name] for name in SCHEDULE if name in results}
    return results["out"]


def _attend(
    layout: Layout,
    tensors: Tensors,
    causal: bool,
    max_q_len: int | None,
    scale: float | None,
    window: tuple[int, int],
    q_start: Tensor | None,
    kv_start: Tensor | None,
    k_scale: float | Tensor,
    v_scale: float | Tensor,
    softcap: float,
    alibi_slopes: Tensor | None,
    sinks: Tensor | None,
    return_lse: bool,
    num_splits: int | None,
    batch_invariant: bool,
    out: Tensor | None,
    backend: str | None,
) -> Result:
    optional = {"q_start": q_start, "kv_start": kv_start, "alibi_slopes": alibi_slopes, "sinks": sinks, "out": out}
    for name, tensor in optional.items():
        if tensor is not None:
            tensors[name] = tensor
    if is_dynamo_compiling():
        both = _COMPILED[layout](
            **tensors, causal=causal, max_q_len=max_q_len, scale=scale, window=window, k_scale=k_scale, v_scale=v_scale,
            softcap=softcap, return_lse=return_lse, num_splits=num_splits, batch_invariant=batch_invariant,
            backend=backend,
        )  # fmt: skip
        return both if return_lse else both[0]
    k_scale, v_scale = tensor_or_number(tensors, "k_scale", k_scale), tensor_or_number(tensors, "v_scale", v_scale)
    if out is not None:
        for name in tensors.keys() - {"out"}:
            tensors[name] = apart_from(tensors[name], out)
    _, k, v, *_ = tensors.values()
    settings = Settings(
        layout, causal, max_q_len, scale, tuple(window) if isinstance(window, list) else window, k_scale, v_scale,
        softcap, return_lse, num_splits, batch_invariant, _same_start(k, v),
    )  # fmt: skip
    results = _ATTENTION(tensors, settings, backend)
    return (results["out"], results["lse"]) if return_lse else results["out"]


def _same_start(k: Any, v: Any) -> bool:
    if type(k) is QTensor:
        k, v = (next(iter(planes_of(t).values())) for t in (k, v))
    try:
        # Meta tensors have no address, only an offset into their storage.
        return k.data_ptr() == v.data_ptr() and (not k.is_meta or k.untyped_storage() is v.untyped_storage())
    except (AttributeError, RuntimeError):  # no dense tensors, as the op's checks will say
        return False


def _allocate(q: Tensor, return_lse: bool, **others: Any) -> Any:
    out = q.new_empty(*q.shape[:-1], others["v" if "v" in others else "v_cache"].shape[-1])
    return (out, q.new_empty(q.shape[:-1], dtype=torch.float32)) if return_lse else out


_COMPILED = {
    layout: Compiled(function, ("out", "lse"), _allocate)
    for layout, function in (("dense", attention), ("varlen", varlen_attention), ("paged", paged_attention))
}
