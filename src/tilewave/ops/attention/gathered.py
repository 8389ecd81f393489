"""Ragged attention in plain PyTorch without reading a length on the host.

Shapes cannot depend on the lengths, so the queries are gathered into as many tiles as there could be, and every tile
looks at the longest run of keys that there could be.
"""

from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import pad

from tilewave.formats.qtensor import Stored
from tilewave.ops.attention.blocked import KEY_BLOCK, QUERY_BLOCK, Call, Tiles
from tilewave.ops.attention.problem import MAX_TOKENS
from tilewave.runtime.launch import ceil_div


def attend(call: Call) -> None:
    problem, device = call.problem, call.q.device
    batch, tokens = problem.batch, call.q.shape[1]
    q_begin, q_len = _extents(call, "cu_seqlens_q", tokens)
    k_begin, k_len = _extents(call, "cu_seqlens_k", problem.max_keys)
    k_len = call.tensors.get("seq_lens", k_len).long().clamp(0, problem.max_keys)
    position = call.tensors.get("q_start", k_len - q_len).long().clamp(-2 * MAX_TOKENS, 2 * MAX_TOKENS)
    first_key = torch.maximum(call.tensors.get("kv_start", k_len * 0), position - problem.left).clamp(min=0)
    end_key = torch.minimum(k_len, position + q_len + problem.right)

    if problem.varlen_queries:
        rows = QUERY_BLOCK // 4 if problem.batch_invariant else min(ceil_div(tokens, batch), QUERY_BLOCK)
        count = tokens // rows + batch
    else:
        rows = min(tokens, QUERY_BLOCK)
        count = batch * ceil_div(tokens, rows)
    tile, own_tiles = torch.arange(count, device=device), (q_len + rows - 1) // rows
    tile_ends = own_tiles.cumsum(0)
    sequence = torch.searchsorted(tile_ends, tile, right=True).clamp(max=batch - 1)
    token = ((tile - (tile_ends - own_tiles)[sequence]) * rows)[:, None] + torch.arange(rows, device=device)
    outer = (sequence * (not problem.varlen_queries))[:, None]
    index = (q_begin[sequence, None] + token).clamp(max=tokens - 1)
    destination = torch.where(token < q_len[sequence, None], index, tokens)  # padding rows land in a spare row

    out = pad(call.out, (0, 0, 0, 0, 0, 1))
    lse = out.new_empty(out.shape[:-1], dtype=torch.float32)
    mask, at_once = call.per_sequence("mask", slice(None)), call.tiles_at_once(rows)
    for part in (slice(n, n + at_once) for n in range(0, count, at_once)):
        owners = sequence[part]
        tiles = Tiles(
            q=call.q[outer[part], index[part]],
            position=position[owners] + token[part, 0],
            first_key=first_key[owners],
            end_key=end_key[owners],
            slopes=call.per_sequence("alibi_slopes", owners),
            mask=None if mask is None else mask[outer[part], :, index[part]].transpose(1, 2),
            tree=None if call.tree is None else call.tree[outer[part], index[part]],
            first_new=position[owners],
            keys=range(problem.max_keys),
            fetch=partial(_gather_keys, call, owners[:, None], k_begin[owners, None]),
        )
        tile_out, lse[outer[part], destination[part]] = call.attend(tiles)
        out[outer[part], destination[part]] = tile_out.to(out.dtype)
    call.out.copy_(out[:, :-1])
    if call.lse is not None:
        call.lse.copy_(lse[:, :-1])


def _extents(call: Call, name: str, tokens: int) -> tuple[Tensor, Tensor]:
    """Each sequence's first token and length."""
    if name not in call.tensors:
        zeros = torch.zeros(call.problem.batch, dtype=torch.int64, device=call.q.device)
        return zeros, zeros + tokens
    offsets = call.tensors[name].long().clamp(0, tokens)
    return offsets[:-1], offsets.diff().clamp(min=0)


def _gather_keys(call: Call, sequence: Tensor, k_begin: Tensor, first: int, end: int) -> tuple[Stored, Stored]:
    problem = call.problem
    if problem.batch_invariant and "mask" not in call.tensors:  # the same blocks, however long the others are
        end = first + KEY_BLOCK
    key = (k_begin + torch.arange(first, end, device=k_begin.device)).clamp(max=problem.max_keys - 1)
    outer = sequence * (problem.layout == "dense")
    if problem.layout == "paged":
        pages, size = call.k.shape[:2]
        outer, key = call.tensors["block_table"][sequence, key // size].clamp(0, pages - 1), key % size
    return call.k[outer, key], call.v[outer, key]
