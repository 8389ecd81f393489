"""The `torch` back end: PyTorch's fused kernels where they fit, and `blocked` for the rest.

On a CPU the lengths are at hand, so each sequence is cut out and treated as a dense one. On an accelerator reading them
would wait for the device, so ragged calls go through `gathered`.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from tilewave.formats.qtensor import Stored, each_plane
from tilewave.ops.attention import gathered
from tilewave.ops.attention.blocked import QUERY_BLOCK, Call, Tiles
from tilewave.ops.attention.problem import MAX_TOKENS, UNBOUNDED, Attention
from tilewave.runtime.launch import ceil_div
from tilewave.runtime.tensor_spec import Tensors

_CPU_VECTOR = 32  # with fewer keys than fill a vector, PyTorch's kernel turns a NaN query into zeros
_UNFUSED = frozenset(["mask", "tree_mask", "alibi_slopes", "sinks", "k_scale", "v_scale", "lse"])


def run(problem: Attention, tensors: Tensors) -> None:
    if problem.out.numel == 0 or problem.batch == 0:
        return
    if problem.out_is_new and _is_plain(problem, tensors):  # the commonest call, where slicing and copying would show
        del tensors["out"]  # PyTorch allocates its own, which can then take this memory
        q, k, v = tensors["q"].transpose(1, 2), tensors["k"].transpose(1, 2), tensors["v"].transpose(1, 2)
        out = _fused(q, k, v, is_causal=problem.right == 0, scale=problem.scale)
        tensors["out"] = out.transpose(1, 2).contiguous()
        return
    q, k, v, out = (_viewed(tensors[b.name], b.shape) for b in (problem.q, problem.k, problem.v, problem.out))
    call = Call(problem, tensors, q, k, v, out, tensors["lse"].view(problem.lse.shape) if problem.lse else None)
    alike = problem.layout == "dense" and not tensors.keys() & {"seq_lens", "q_start", "kv_start"}
    if alike and not problem.batch_invariant:
        _attend_dense(call, slice(0, problem.batch), (slice(None), slice(None)), k, v, k.shape[1] - q.shape[1], 0)
    elif q.device.type == "cpu":
        _attend_each(call)
    else:
        gathered.attend(call)


def _fused(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
    out = scaled_dot_product_attention(q, k, v, enable_gqa=True, **options)
    if q.is_cpu and k.shape[2] < _CPU_VECTOR:
        out = out.masked_fill(q.isnan().any(3, keepdim=True), torch.nan)
    return out


def _is_plain(problem: Attention, tensors: Tensors) -> bool:
    """Whether one call of PyTorch's flash kernel is all there is to do."""
    if (
        problem.layout != "dense"
        or tensors.keys() - {"q", "k", "v", "out"}
        or problem.batch_invariant
        or problem.quantized
    ):
        return False
    whole = problem.left == UNBOUNDED and problem.right in (0, UNBOUNDED) and problem.q.shape[1] == problem.max_keys
    return whole and _fusable(problem, tensors, tensors["q"], tensors["k"], tensors["v"])


def _viewed(tensor: Any, shape: tuple[int, ...]) -> Any:
    if len(tensor.shape) == len(shape):
        return tensor
    return each_plane(tensor, lambda plane: plane.view(*shape[:-1], plane.shape[-1]))


def _paged(pages: Tensor, kept: slice, cache: Tensor) -> Tensor:
    return cache.index_select(0, pages).flatten(0, 1)[None, kept]


def _attend_each(call: Call) -> None:
    problem, names = call.problem, ("cu_seqlens_q", "cu_seqlens_k", "seq_lens", "q_start", "kv_start")
    lists = {name: call.tensors[name].tolist() for name in names if name in call.tensors}

    def entry(name: str, index: int, default: int, least: int, most: int) -> int:
        return min(max(lists[name][index], least), most) if name in lists else default

    tokens, max_keys = call.q.shape[1], problem.max_keys
    for b in range(problem.batch):
        q_begin, k_begin = entry("cu_seqlens_q", b, 0, 0, tokens), entry("cu_seqlens_k", b, 0, 0, max_keys)
        q_len = entry("cu_seqlens_q", b + 1, tokens, q_begin, tokens) - q_begin
        k_len = entry("seq_lens", b, entry("cu_seqlens_k", b + 1, max_keys, k_begin, max_keys) - k_begin, 0, max_keys)
        position = entry("q_start", b, k_len - q_len, -2 * MAX_TOKENS, 2 * MAX_TOKENS)
        first_key = max(entry("kv_start", b, 0, 0, k_len), min(position - problem.left, k_len))
        if problem.layout == "paged":
            size = call.k.shape[1]
            pages = call.tensors["block_table"][b, first_key // size : ceil_div(k_len, size)]
            pages, kept = pages.clamp(0, len(call.k) - 1), slice(first_key % size, k_len - first_key // size * size)
            k, v = (each_plane(cache, partial(_paged, pages, kept)) for cache in (call.k, call.v))
        else:
            outer = 0 if problem.layout == "varlen" else b
            k, v = (t[outer, None, k_begin + first_key : k_begin + k_len] for t in (call.k, call.v))
        outer = 0 if problem.varlen_queries else b
        where = slice(outer, outer + 1), slice(q_begin, q_begin + q_len)
        if q_len:
            _attend_dense(call, slice(b, b + 1), where, k, v, position - first_key, first_key)


def _attend_dense(
    call: Call, sequences: slice, where: tuple[slice, slice], k: Stored, v: Stored, position: int, cropped: int
) -> None:
    """Sequences of one shape. Their queries are q[where]; k and v lack the first `cropped` keys."""
    problem, q, out = call.problem, call.q[where], call.out[where]
    count, queries = q.shape[:2]

    def seen(first: int, end: int) -> range:
        return range(max(position + first - problem.left, 0), max(min(position + end + problem.right, k.shape[1]), 0))

    stored = seen(0, queries)
    if stored and isinstance(k, Tensor) and isinstance(v, Tensor) and _fusable(problem, call.tensors, q, k, v):
        kept = slice(stored.start, stored.stop)
        if _attend_fused(problem, q, k[:, kept], v[:, kept], out, position - stored.start):
            return
    slopes, mask = call.per_sequence("alibi_slopes", sequences), call.per_sequence("mask", sequences)
    at_once = call.tiles_at_once(min(queries, QUERY_BLOCK))
    for part in (slice(n, n + at_once) for n in range(0, count, at_once)):
        for first in range(0, queries, QUERY_BLOCK):
            rows = slice(first, min(first + QUERY_BLOCK, queries))
            tiles = Tiles(
                q=q[part, rows],
                position=torch.full((1,), position + first, device=q.device),
                first_key=torch.full((1,), stored.start, device=q.device),
                end_key=torch.full((1,), stored.stop, device=q.device),
                slopes=None if slopes is None else slopes[part],
                mask=None if mask is None else mask[part, :, rows, cropped:],
                tree=None if call.tree is None else call.tree[where][part, rows],
                first_new=torch.full((1,), position, device=q.device),
                keys=seen(first, rows.stop),
                fetch=partial(_slice_keys, k[part], v[part]),
            )
            out[part, rows], lse = call.attend(tiles)
            if call.lse is not None:
                call.lse[where][part, rows] = lse


def _slice_keys(k: Stored, v: Stored, first: int, end: int) -> tuple[Stored, Stored]:
    return k[:, first:end], v[:, first:end]


def _fusable(problem: Attention, tensors: Tensors, q: Tensor, k: Tensor, v: Tensor) -> bool:
    """Whether PyTorch has a flash kernel for this. Its fallback would hold queries x keys scores."""
    if tensors.keys() & _UNFUSED or problem.softcap or problem.v_scale != 1 or problem.scale <= 0:
        return False
    if not (
        q.dtype == k.dtype == v.dtype and q.shape[3] == v.shape[3] and q.stride(3) == k.stride(3) == v.stride(3) == 1
    ):
        return False
    if q.is_cuda:
        q, k, v = (t.transpose(1, 2) for t in (q, k, v))
        params = torch.backends.cuda.SDPAParams(q, k, v, None, 0.0, False, True)
        return torch.backends.cuda.can_use_flash_attention(params) and not torch.is_autocast_enabled("cuda")
    return q.is_cpu and not torch.is_autocast_enabled("cpu")


def _attend_fused(problem: Attention, q: Tensor, k: Tensor, v: Tensor, out: Tensor, position: int) -> bool:
    """Serve the call with PyTorch's flash kernel, or return False if it needs a mask that the kernel cannot take."""
    queries, keys = q.shape[1], k.shape[1]
    fused = partial(_fused, scale=problem.scale)
    k, v = k.transpose(1, 2), v.transpose(1, 2)
    sees_first = position + queries - 1 <= problem.left
    if queries == 1:  # a group's heads become queries, so that its keys are read once
        out.copy_(fused(q.reshape(len(q), problem.kv_heads, problem.group, -1), k, v).reshape(out.shape))
    elif sees_first and position + problem.right >= keys - 1:
        out.copy_(fused(q.transpose(1, 2), k, v).transpose(1, 2))
    elif sees_first and position + problem.right == 0 and queries == keys:
        out.copy_(fused(q.transpose(1, 2), k, v, is_causal=True).transpose(1, 2))
    elif q.is_cpu and position + problem.right >= 0 and position + queries - 1 - problem.left < keys:
        for first in range(0, queries, 2 * QUERY_BLOCK):
            end = min(first + 2 * QUERY_BLOCK, queries)
            low, high = max(position + first - problem.left, 0), min(position + end + problem.right, keys)
            age = torch.arange(position + first, position + end)[:, None] - torch.arange(low, high)
            visible = (age <= problem.left) & (-age <= problem.right)
            part = fused(q[:, first:end].transpose(1, 2), k[:, :, low:high], v[:, :, low:high], attn_mask=visible)
            out[:, first:end] = part.transpose(1, 2)
    else:
        return False
    return True
