"""The linear-attention recurrences.

Inputs are [B, T, H, D], and `decay` is a multiplier. The state is float32 [B, H, D, D], and zero if absent. Each call
returns (out, the new state), and changes the caller's state only if it is also `state_out`.
"""

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from tilewave.ops.recurrent import eager
from tilewave.ops.recurrent.problem import RULES, check
from tilewave.runtime.dispatch import Op, Tensors
from tilewave.runtime.library import Compiled

_OPS = {rule: Op(rule, check, {"triton": "tilewave.ops.recurrent.portable"}, eager.run) for rule in RULES}


def gated_linear_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    decay: Tensor,
    state: Tensor | None = None,
    *,
    scale: float | None = None,
    state_out: Tensor | None = None,
    backend: str | None = None,
) -> tuple[Tensor, Tensor]:
    """With S as [key, value], each token does S = decay * S + outer(k, v), and then out = scale * q @ S."""
    return _recur("gated_linear_attention", {"q": q, "k": k, "v": v, "decay": decay}, state, state_out, scale, backend)


def rwkv6(
    r: Tensor,
    k: Tensor,
    v: Tensor,
    decay: Tensor,
    u: Tensor,
    state: Tensor | None = None,
    *,
    state_out: Tensor | None = None,
    backend: str | None = None,
) -> tuple[Tensor, Tensor]:
    """With S as [key, value] and u [H, D]: out = r @ (S + outer(u * k, v)), and then S = decay * S + outer(k, v)."""
    return _recur("rwkv6", {"r": r, "k": k, "v": v, "decay": decay, "u": u}, state, state_out, 1.0, backend)


def rwkv7(
    r: Tensor,
    decay: Tensor,
    k: Tensor,
    v: Tensor,
    a: Tensor,
    b: Tensor,
    state: Tensor | None = None,
    *,
    state_out: Tensor | None = None,
    backend: str | None = None,
) -> tuple[Tensor, Tensor]:
    """With S as [value, key], each token does S = S * decay + outer(S @ a, b) + outer(v, k), and then out = S @ r."""
    return _recur("rwkv7", {"r": r, "k": k, "v": v, "decay": decay, "a": a, "b": b}, state, state_out, 1.0, backend)


def _recur(
    rule: str,
    tensors: Tensors,
    state: Tensor | None,
    state_out: Tensor | None,
    scale: float | None,
    backend: str | None,
) -> tuple[Tensor, Tensor]:
    if is_dynamo_compiling():
        return _COMPILED[rule](**tensors, state=state, state_out=state_out, scale=scale, backend=backend)
    if state is not None:
        tensors["state"] = state
    if state_out is not None:
        tensors["state_out"] = state_out
    results = _OPS[rule](tensors, (rule, scale), backend)
    return results["out"], results["state_out"]


def _allocate(**arguments: Any) -> tuple[Tensor, Tensor]:
    first = next(iter(arguments.values()))
    batch, _, heads, size = first.shape
    return first.new_empty(first.shape), first.new_empty(batch, heads, size, size, dtype=torch.float32)


_COMPILED = {f.__name__: Compiled(f, ("out", "state_out"), _allocate) for f in (gated_linear_attention, rwkv6, rwkv7)}
