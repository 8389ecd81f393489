"""Functions under FlashAttention's documented ones, which packages import too: diffusers, ESM and vLLM among them."""

from typing import Any, NoReturn

import torch
from torch import Tensor

from tilewave.errors import UnsupportedError
from tilewave.flash_attn import flash_attn_func
from tilewave.flash_attn._rotary import apply_rotary_emb


def forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float,
    softmax_scale: float,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    alibi_slopes: Tensor | None,
    return_softmax: bool,
) -> tuple[Tensor, ...]:
    """The output and the LSE. The two empty tensors after them stand for dropout's mask and its random state."""
    window = (window_size_left, window_size_right)
    results = flash_attn_func(
        q, k, v, dropout_p, softmax_scale, causal, window, softcap, alibi_slopes, return_attn_probs=True
    )
    return *results, torch.empty(0, dtype=torch.int64, device=q.device)


def backward(*_: Any, **__: Any) -> NoReturn:
    raise UnsupportedError("tilewave stands in for flash-attn here, and has no backward pass")


def apply_rotary(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    seqlen_offsets: int | Tensor = 0,
    cu_seqlens: Tensor | None = None,
    max_seqlen: int | None = None,
    interleaved: bool = False,
    inplace: bool = False,
    conjugate: bool = False,
) -> Tensor:
    """`apply_rotary_emb` with its arguments in another order. `conjugate` turns the other way."""
    return apply_rotary_emb(x, cos, -sin if conjugate else sin, interleaved, inplace, seqlen_offsets, cu_seqlens)
