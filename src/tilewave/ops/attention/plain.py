"""Unfused attention, with the whole score matrix between two products: the yardstick of `doctor` and `bench -fa 0`."""

import torch
from torch import Tensor


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    positions: Tensor,
    window: int | None = None,
    scale: float | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    """q [B, Sq, Hq, D] at `positions` [Sq] sees the keys up to its own, or the last `window` of them."""
    _, keys, kv_heads, size = k.shape
    scores = torch.einsum("bqhgd,bkhd->bhgqk", q.unflatten(2, (kv_heads, -1)) * (scale or size**-0.5), k)
    age = positions[:, None] - torch.arange(keys, device=q.device)
    scores.masked_fill_((age < 0) | (age >= (window or keys)), -torch.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks.to(q.dtype).view(kv_heads, -1, 1, 1).expand(*scores.shape[:-1], 1)], -1)
    return torch.einsum("bhgqk,bkhd->bqhgd", scores.softmax(-1)[..., :keys], v).flatten(2, 3)
