"""The linear-attention recurrences.

Inputs are [B, T, H, D], and `decay` is a multiplier. The state is float32 [B, H, D, D], and zero if absent. Each call
returns (out, the new state), and changes the caller's state only if it is also `state_out`.

With `cu_seqlens` [N + 1], B is 1, and N sequences are packed along T. With `state_slots` [N], sequence n uses
`state[state_slots[n]]`, in place, and -1 skips it.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from tilewave.ops.recurrent import eager
from tilewave.ops.recurrent.problem import DELTA, MAMBA2, RULES, Settings, check, check_values
from tilewave.runtime.aliasing import apart_from
from tilewave.runtime.backends import Backend, Llvm, Torch, Triton
from tilewave.runtime.dispatch import Op
from tilewave.runtime.library import Compiled
from tilewave.runtime.tensor_spec import Tensors

_BACKENDS: list[Backend] = [Triton(f"{__name__}.portable"), Llvm(f"{__name__}.cpu"), Torch(eager.run)]
_OPS = {rule: Op(rule, check, _BACKENDS, check_values) for rule in RULES}


def gated_linear_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    decay: Tensor,
    state: Tensor | None = None,
    *,
    scale: float | None = None,
    cu_seqlens: Tensor | None = None,
    state_slots: Tensor | None = None,
    state_out: Tensor | None = None,
    backend: str | None = None,
) -> tuple[Tensor, Tensor]:
    """With S as [key, value], each token does S = decay * S + outer(k, v), and then out = scale * q @ S."""
    inputs = {"q": q, "k": k, "v": v, "decay": decay}
    return _recur("gated_linear_attention", inputs, state, cu_seqlens, state_slots, state_out, scale, backend)


def rwkv6(
    r: Tensor,
    k: Tensor,
    v: Tensor,
    decay: Tensor,
    u: Tensor,
    state: Tensor | None = None,
    *,
    cu_seqlens: Tensor | None = None,
    state_slots: Tensor | None = None,
    state_out: Tensor | None = None,
    backend: str | None = None,
) -> tuple[Tensor, Tensor]:
    """With S as [key, value] and u [H, D]: out = r @ (S + outer(u * k, v)), and then S = decay * S + outer(k, v)."""
    inputs = {"r": r, "k": k, "v": v, "decay": decay, "u": u}
    return _recur("rwkv6", inputs, state, cu_seqlens, state_slots, state_out, 1.0, backend)


def rwkv7(
    r: Tensor,
    decay: Tensor,
    k: Tensor,
    v: Tensor,
    a: Tensor,
    b: Tensor,
    state: Tensor | None = None,
    *,
    cu_seqlens: Tensor | None = None,
    state_slots: Tensor | None = None,
    state_out: Tensor | None = None,
    backend: str | None = None,
) -> tuple[Tensor, Tensor]:
    """With S as [value, key], each token does S = S * decay + outer(S @ a, b) + outer(v, k), and then out = S @ r."""
    inputs = {"r": r, "k": k, "v": v, "decay": decay, "a": a, "b": b}
    return _recur("rwkv7", inputs, state, cu_seqlens, state_slots, state_out, 1.0, backend)


def gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    log_decay: Tensor,
    beta: Tensor,
    state: Tensor | None = None,
    *,
    scale: float | None = None,
    cu_seqlens: Tensor | None = None,
    state_slots: Tensor | None = None,
    state_out: Tensor | None = None,
    backend: str | None = None,
) -> tuple[Tensor, Tensor]:
    """Each token does S *= exp(log_decay), then S += outer(k, beta * (v - k @ S)), and then out = scale * q @ S.

    q and k are [B, T, Hk, Dk], and normalised. v is [B, T, Hv, Dv], the gates [B, T, Hv], and S [B, Hv, Dk, Dv].
    """
    inputs = {"q": q, "k": k, "v": v, "log_decay": log_decay, "beta": beta}
    return _recur(DELTA, inputs, state, cu_seqlens, state_slots, state_out, scale, backend)


def mamba2(
    x: Tensor,
    dt: Tensor,
    a: Tensor,
    b: Tensor,
    c: Tensor,
    d: Tensor | None = None,
    state: Tensor | None = None,
    *,
    dt_bias: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    state_slots: Tensor | None = None,
    state_out: Tensor | None = None,
    backend: str | None = None,
) -> tuple[Tensor, Tensor]:
    """Each token does S = exp(a * dt) * S + outer(b, dt * x), and then out = c @ S + d * x.

    x is [B, T, H, D] and dt [B, T, H]. b and c are [B, T, groups, N], and S [B, H, N, D]. a, d and `dt_bias` are [H].
    With `dt_bias`, dt is first replaced by softplus(dt + dt_bias).
    """
    inputs = {"x": x, "dt": dt, "a": a, "b": b, "c": c}
    inputs |= {name: vector for name, vector in (("d", d), ("dt_bias", dt_bias)) if vector is not None}
    return _recur(MAMBA2, inputs, state, cu_seqlens, state_slots, state_out, 1.0, backend)


def layer_recurrence(
    rule: str,
    inputs: Tensors,
    state: Tensor,
    *,
    cu_seqlens: Tensor | None,
    state_slots: Tensor,
    kept: Tensor | None = None,
    scale: float | None = None,
    cycles_heads: bool = False,
    backend: str | None = None,
) -> Tensor:
    """A recurrence for a model's layer, in place, with the inputs and options that `problem.Recurrence` describes."""
    tensors = inputs | {"state": state, "state_out": state, "state_slots": state_slots}
    tensors |= {name: tensor for name, tensor in (("cu_seqlens", cu_seqlens), ("kept", kept)) if tensor is not None}
    return _OPS[rule](tensors, Settings(rule, scale, cycles_heads, is_state_ready=True), backend)["out"]


def _recur(
    rule: str,
    tensors: Tensors,
    state: Tensor | None,
    cu_seqlens: Tensor | None,
    state_slots: Tensor | None,
    state_out: Tensor | None,
    scale: float | None,
    backend: str | None,
) -> tuple[Tensor, Tensor]:
    if state_slots is not None and state_out is None:
        state_out = state
    optional = {"state": state, "cu_seqlens": cu_seqlens, "state_slots": state_slots, "state_out": state_out}
    if is_dynamo_compiling():
        return _COMPILED[rule](**tensors, **optional, scale=scale, backend=backend)
    tensors |= {name: tensor for name, tensor in optional.items() if tensor is not None}
    if state_out is not None:
        for name in tensors.keys() - {"state_out"}:
            tensors[name] = apart_from(tensors[name], state_out, in_place=name == "state")
    results = _OPS[rule](tensors, Settings(rule, scale), backend)
    return results["out"], results["state_out"]


def _allocate(rule: str, cu_seqlens: Tensor | None, **inputs: Any) -> tuple[Tensor, Tensor]:
    q, k, v = (inputs[name] for name in RULES[rule].inputs[:3])
    count = k.shape[0] if cu_seqlens is None else cu_seqlens.shape[0] - 1
    return q.new_empty(v.shape), q.new_empty(count, v.shape[2], k.shape[3], v.shape[3], dtype=torch.float32)


_COMPILED = {
    function.__name__: Compiled(function, ("out", "state_out"), partial(_allocate, function.__name__))
    for function in (gated_linear_attention, rwkv6, rwkv7, gated_delta_rule, mamba2)
}
