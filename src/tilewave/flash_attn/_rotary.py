"""`flash_attn.layers.rotary`. The caller's tables may hold any angles, so `tw.rope`, with its own, cannot serve."""

from typing import Any

import torch
from torch import Tensor

from tilewave.errors import InvalidValueError, UnsupportedError


def rotated(x: Tensor, positions: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    """x [..., heads, channels] by the tables' rows at `positions` [...]."""
    if cos.ndim != 2 or sin.shape != cos.shape or 2 * cos.shape[1] > x.shape[-1]:
        raise InvalidValueError(f"rotary_cos and rotary_sin must both be [positions, at most {x.shape[-1] // 2}]")
    pairs = cos.shape[1]
    cos, sin = (table[positions.clamp(0, len(table) - 1)].float().unsqueeze(-2) for table in (cos, sin))
    first, second = (
        (slice(0, 2 * pairs, 2), slice(1, 2 * pairs, 2)) if interleaved else (slice(pairs), slice(pairs, 2 * pairs))
    )
    out, a, b = x.clone(), x[..., first], x[..., second]
    out[..., first], out[..., second] = a * cos - b * sin, a * sin + b * cos
    return out


def apply_rotary_emb(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool = False,
    inplace: bool = False,
    seqlen_offsets: int | Tensor = 0,
    cu_seqlens: Tensor | None = None,
    max_seqlen: int | None = None,
) -> Tensor:
    """x [B, S, H, D], or with `cu_seqlens` [T, H, D]. A sequence's positions begin at its `seqlen_offsets`."""
    starts = torch.as_tensor(seqlen_offsets, device=x.device).reshape(-1)
    if cu_seqlens is None:
        if isinstance(seqlen_offsets, int) and seqlen_offsets + x.shape[1] > len(cos):
            raise InvalidValueError(f"cos has {len(cos)} positions, and x reaches {seqlen_offsets + x.shape[1]}")
        positions = starts[:, None] + torch.arange(x.shape[1], device=x.device)
    else:
        tokens = torch.arange(len(x), device=x.device)
        sequences = torch.bucketize(tokens, cu_seqlens[1:-1], right=True)
        positions = tokens + (starts - cu_seqlens[:-1])[sequences]
    out = rotated(x, positions, cos, sin, interleaved)
    return x.copy_(out) if inplace else out


apply_rotary_emb_func = apply_rotary_emb


class RotaryEmbedding(torch.nn.Module):
    """Other packages read its private members, so those have FlashAttention's names too."""

    inv_freq: Tensor

    def __init__(
        self, dim: int, base: float = 10000.0, interleaved: bool = False, scale_base: Any = None, device: Any = None
    ) -> None:
        super().__init__()
        if scale_base is not None:
            raise UnsupportedError("scale_base asks for xPos, which tilewave lacks")
        self.dim, self.base, self.interleaved, self.scale = dim, float(base), interleaved, None
        self.register_buffer("inv_freq", self._compute_inv_freq(device), persistent=False)
        self._cos_cached = self._sin_cached = torch.empty(0)

    def _compute_inv_freq(self, device: Any = None) -> Tensor:
        return self.base ** -(torch.arange(0, self.dim, 2, dtype=torch.float32, device=device) / self.dim)

    def _update_cos_sin_cache(self, seqlen: int, device: Any = None, dtype: Any = None) -> None:
        table = self._cos_cached
        if len(table) < seqlen or (table.device, table.dtype) != (device, dtype):
            angles = torch.arange(seqlen, device=device)[:, None] * self._compute_inv_freq(device)
            self._cos_cached, self._sin_cached = angles.cos().to(dtype), angles.sin().to(dtype)

    def forward(
        self,
        qkv: Tensor,
        kv: Tensor | None = None,
        seqlen_offset: int | Tensor = 0,
        max_seqlen: int | None = None,
        num_heads_q: int | None = None,
    ) -> Any:
        """Rotates Q and K in place: of qkv [B, S, 3, H, D] or [B, S, all heads, D], or of q and kv [B, S, 2, H, D]."""
        needed = max_seqlen or qkv.shape[1] + int(torch.as_tensor(seqlen_offset).max())
        self._update_cos_sin_cache(needed, qkv.device, qkv.dtype)
        if kv is not None:
            parts = [qkv, kv[:, :, 0]]
        elif qkv.ndim == 5:
            parts = [qkv[:, :, 0], qkv[:, :, 1]]
        elif num_heads_q is None:
            raise InvalidValueError("qkv has all its heads on one axis, so num_heads_q must be given")
        else:
            parts = [qkv[:, :, : (qkv.shape[2] + num_heads_q) // 2]]
        for part in parts:
            apply_rotary_emb(part, self._cos_cached, self._sin_cached, self.interleaved, True, seqlen_offset)
        return qkv if kv is None else (qkv, kv)
