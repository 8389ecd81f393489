"""Attention over keys that are sharded by position across the ranks of a `torch.distributed` group.

Every rank passes the same queries, and its own run of each sequence's keys: rank 0 the first, rank 1 the next, and so
on. A run may have any length, 0 too. Every rank gets the whole result, and only results travel between them.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from tilewave.errors import InvalidValueError
from tilewave.formats.qtensor import Stored
from tilewave.ops import attention as local
from tilewave.ops.merge import merge_attention
from tilewave.runtime.dispatch import check_call

__all__ = ["attention", "paged_attention"]


def attention(
    q: Tensor,
    k: Stored,
    v: Stored,
    *,
    seq_lens: Tensor | None = None,
    group: dist.ProcessGroup | None = None,
    **options: Any,
) -> Any:
    """As `tw.attention`. `seq_lens` and `mask` cover this rank's keys; positions count through the whole sequence."""
    check_call(local.attention, q, k, v, seq_lens=seq_lens, **options)  # before any rank is waited for
    lengths = torch.full((len(q),), k.shape[1], device=q.device) if seq_lens is None else seq_lens
    return _across(group, partial(local.attention, q, k, v, seq_lens=seq_lens), q.shape[1], lengths, options)


def paged_attention(
    q: Tensor,
    k_cache: Stored,
    v_cache: Stored,
    block_table: Tensor,
    seq_lens: Tensor,
    cu_seqlens_q: Tensor | None = None,
    *,
    group: dist.ProcessGroup | None = None,
    **options: Any,
) -> Any:
    """As `tw.paged_attention`, with this rank's own pages, table and lengths."""
    arguments = (q, k_cache, v_cache, block_table, seq_lens, cu_seqlens_q)
    check_call(local.paged_attention, *arguments, **options)
    queries = 1 if cu_seqlens_q is None else cu_seqlens_q.diff()
    return _across(group, partial(local.paged_attention, *arguments), queries, seq_lens, options)


def _across(
    group: dist.ProcessGroup | None,
    attend: Callable[..., Any],
    queries: int | Tensor,
    lengths: Tensor,
    options: dict[str, Any],
) -> Any:
    if not dist.is_initialized():
        raise InvalidValueError("group does not exist yet; call torch.distributed.init_process_group first")
    all_lengths = torch.stack(_gathered(lengths.long(), group))  # [rank, sequence]
    before = all_lengths[: dist.get_rank(group)].sum(0)
    q_start, kv_start = options.pop("q_start", None), options.pop("kv_start", None)
    options["q_start"] = (all_lengths.sum(0) - queries if q_start is None else q_start) - before
    options["kv_start"] = None if kv_start is None else (kv_start - before).clamp(min=0)
    sinks, wants_lse, out = options.pop("sinks", None), options.pop("return_lse", False), options.pop("out", None)

    outs, lses = (_gathered(part, group) for part in attend(**options, return_lse=True))
    backend = None if options.get("backend") in ("hopper", "cpu") else options.get("backend")  # which have no merge
    merged, lse = merge_attention(outs, lses, sinks=sinks, backend=backend)
    merged = merged if out is None else out.copy_(merged)
    return (merged, lse) if wants_lse else merged


def _gathered(local: Tensor, group: dist.ProcessGroup | None) -> list[Tensor]:
    parts = [local.new_empty(local.shape) for _ in range(dist.get_world_size(group))]
    dist.all_gather(parts, local.detach().contiguous(), group)
    return parts
