"""The recurrences as their formulas, in float64."""

import torch
from torch import Tensor


def recur(rule: str, inputs: dict[str, Tensor], state: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    inputs, state, outs = {name: x.double() for name, x in inputs.items()}, state.double(), []
    for token in range(inputs["k"].shape[1]):
        x = {name: every[:, token] for name, every in inputs.items() if name != "u"}
        pair = torch.einsum("bhi,bhj->bhij", x["k"], x["v"])
        if rule == "gated_linear_attention":
            state = x["decay"][..., None] * state + pair
            outs.append(scale * torch.einsum("bhi,bhij->bhj", x["q"], state))
        elif rule == "rwkv6":
            outs.append(torch.einsum("bhi,bhij->bhj", x["r"], state + inputs["u"][..., None] * pair))
            state = x["decay"][..., None] * state + pair
        else:
            recalled = torch.einsum("bhij,bhj->bhi", state, x["a"])
            state = state * x["decay"][..., None, :] + torch.einsum("bhi,bhj->bhij", recalled, x["b"]) + pair.mT
            outs.append(torch.einsum("bhij,bhj->bhi", state, x["r"]))
    return torch.stack(outs, 1) if outs else inputs["k"], state
