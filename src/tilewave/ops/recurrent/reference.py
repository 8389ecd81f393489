"""The recurrences as their formulas, in float64."""

import torch
from torch import Tensor


def recur(rule: str, inputs: dict[str, Tensor], state: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    inputs, state, outs = {name: x.double() for name, x in inputs.items()}, state.double(), []
    if rule == "mamba2":
        return _mamba2(state, **inputs)
    if rule == "gated_delta_rule":
        ratio = inputs["v"].shape[2] // max(inputs["k"].shape[2], 1)
        inputs |= {name: inputs[name].repeat_interleave(ratio, 2) for name in ("q", "k")}
    for token in range(inputs["k"].shape[1]):
        x = {name: every[:, token] for name, every in inputs.items() if name != "u"}
        pair = torch.einsum("bhi,bhj->bhij", x["k"], x["v"])
        if rule == "gated_linear_attention":
            state = x["decay"][..., None] * state + pair
            outs.append(scale * torch.einsum("bhi,bhij->bhj", x["q"], state))
        elif rule == "gated_delta_rule":
            state = x["log_decay"].exp()[..., None, None] * state
            recalled = torch.einsum("bhi,bhij,bhk->bhkj", x["k"], state, x["k"])
            state = state + x["beta"][..., None, None] * (pair - recalled)
            outs.append(scale * torch.einsum("bhi,bhij->bhj", x["q"], state))
        elif rule == "rwkv6":
            outs.append(torch.einsum("bhi,bhij->bhj", x["r"], state + inputs["u"][..., None] * pair))
            state = x["decay"][..., None] * state + pair
        else:
            recalled = torch.einsum("bhij,bhj->bhi", state, x["a"])
            state = state * x["decay"][..., None, :] + torch.einsum("bhi,bhj->bhij", recalled, x["b"]) + pair.mT
            outs.append(torch.einsum("bhij,bhj->bhi", state, x["r"]))
    return torch.stack(outs, 1) if outs else inputs["v"], state


def _mamba2(
    state: Tensor,
    x: Tensor,
    dt: Tensor,
    a: Tensor,
    b: Tensor,
    c: Tensor,
    d: Tensor | None = None,
    dt_bias: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    b, c = (grouped.repeat_interleave(x.shape[2] // max(b.shape[2], 1), 2) for grouped in (b, c))
    dt = dt if dt_bias is None else (dt + dt_bias).exp().log1p()
    out = torch.zeros_like(x) if d is None else d[:, None] * x
    for token in range(x.shape[1]):
        written = torch.einsum("bh,bhi,bhj->bhij", dt[:, token], b[:, token], x[:, token])
        state = (a * dt[:, token]).exp()[..., None, None] * state + written
        out[:, token] += torch.einsum("bhi,bhij->bhj", c[:, token], state)
    return out, state
