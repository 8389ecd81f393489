"""Attention as the plain formula in float64. Slow, and shares no code with any back end."""

from typing import Any

import torch
from torch import Tensor


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool = False,
    mask: Tensor | None = None,
    scale: float | None = None,
    window: tuple[int, int] = (-1, -1),
    q_start: int | None = None,
    kv_start: int = 0,
    k_scale: Any = 1.0,
    v_scale: Any = 1.0,
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """One sequence: q [Sq, Hq, D], k and v [Sk, Hkv, D or Dv], mask [Hq, Sq, Sk] -> (out, lse)."""
    (queries, heads, size), (keys, kv_heads, _) = q.shape, k.shape
    key = torch.arange(keys, device=q.device)
    position = torch.arange(queries, device=q.device) + (keys - queries if q_start is None else q_start)
    age = position[:, None] - key
    left, right = window[0], 0 if causal else window[1]
    seen = (key >= kv_start) & ((age <= left) | (left < 0)) & ((-age <= right) | (right < 0))
    k, v = (torch.where(seen.any(0)[:, None, None], t.double(), 0.0) for t in (k, v))

    grouped = q.double().view(queries, kv_heads, heads // kv_heads, size)
    scores = torch.einsum("qhgd,khd->hgqk", grouped, k * _by_head(k_scale, k)).flatten(0, 1)
    scores *= size**-0.5 if scale is None else scale
    if softcap:
        scores = softcap * torch.tanh(scores / softcap)
    if alibi_slopes is not None:
        scores -= alibi_slopes.double()[:, None, None] * age.abs()
    if mask is not None:
        scores = scores.masked_fill(~mask, -torch.inf) if mask.dtype == torch.bool else scores + mask.double()
    scores = scores.masked_fill(~seen, -torch.inf)

    sink = scores.new_full((heads,), -torch.inf) if sinks is None else sinks.double()
    logits = torch.cat([scores, sink[:, None, None].expand(heads, queries, 1)], -1)
    lse = logits.logsumexp(-1)
    weights = torch.where(lse[..., None] == -torch.inf, 0.0, logits.softmax(-1))[..., :-1]
    out = torch.einsum("hgqk,khd->qhgd", weights.unflatten(0, (kv_heads, -1)), v * _by_head(v_scale, v))
    return out.flatten(1, 2), lse.T


def _by_head(scale: float | Tensor, like: Tensor) -> Tensor:
    return torch.as_tensor(scale, dtype=torch.float64, device=like.device).reshape(-1, 1)
