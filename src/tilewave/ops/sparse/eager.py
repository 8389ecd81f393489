"""The `torch` back end of `sparse_attention`: a few queries' keys are gathered at a time."""

import torch

from tilewave.formats.qtensor import values_of
from tilewave.ops.sparse.problem import SparseAttention
from tilewave.runtime.tensor_spec import Tensors

_GATHERED = 2**24  # values


def run(problem: SparseAttention, tensors: Tensors) -> None:
    page_size = problem.k.shape[1]
    step = max(_GATHERED // max(problem.slots.shape[1] * problem.kv_heads * problem.q.shape[2], 1), 1)
    for q, slots, out in zip(*(tensors[name].split(step) for name in ("q", "slots", "out")), strict=True):
        is_listed = (slots >= 0) & (slots < problem.slot_count)
        slots = slots * is_listed
        k, v = (
            values_of(tensors[name][slots // page_size, slots % page_size], torch.float32)
            for name in ("k_cache", "v_cache")
        )
        scores = torch.einsum("thgd,tkhd->thgk", q.float().unflatten(1, (problem.kv_heads, -1)), k) * problem.scale
        is_seen = is_listed[:, None, None]
        weights = scores.where(is_seen, -torch.inf).softmax(3).where(is_seen, 0.0)
        out.copy_(torch.einsum("thgk,tkhd->thgd", weights, v.where(is_listed[:, :, None, None], 0.0)).flatten(1, 2))
