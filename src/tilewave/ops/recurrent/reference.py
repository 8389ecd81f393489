"""The recurrences as their formulas, in float64."""

import torch
from torch import Tensor


def recur(rule: str, inputs: dict[str, Tensor], state: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    inputs, state, outs = {name: x.double() for name, x in inputs.items()}, state.double(), []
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
