"""The `torch` back end of the recurrences. It has no matmul, which a setting could turn into TF32."""

import torch
from torch import Tensor
from torch.nn.functional import softplus

from tilewave.ops.recurrent.problem import Recurrence, Rule
from tilewave.runtime.tensor_spec import Tensors


def run(problem: Recurrence, tensors: Tensors) -> None:
    inputs = [tensors[spec.name].float() for spec in problem.inputs]
    u = tensors[problem.u.name] if problem.u else None
    if problem.rule.decays_by_head:
        inputs = _for_each_value_head(problem, inputs, tensors)
    out = tensors["out"].zero_()
    for place, slot, kept in problem.sequences.each(tensors):
        state = tensors["state_out"][slot]
        state.copy_(tensors["state"][slot] if problem.state else 0.0)
        if problem.rule.removes:
            state = state.mT  # so every state is [key, value]
        for token, result in enumerate(out[place].unbind(1)):
            if token == kept:
                state = state.clone()
            columns = [every[place][:, token, :, :, None] for every in inputs]
            result.copy_(_step(problem.rule, state, columns, u) * problem.scale)


def _for_each_value_head(problem: Recurrence, inputs: list[Tensor], tensors: Tensors) -> list[Tensor]:
    (q, k, v, log_decay), beta = inputs[:4], inputs[-1]
    if problem.decay_bias:
        log_decay = softplus(log_decay + tensors[problem.decay_bias.name])
    if problem.decay_rate:
        beta = beta.sigmoid() if problem.rule.corrects else log_decay
        log_decay = log_decay * tensors[problem.decay_rate.name]
    heads, key_heads = torch.arange(v.shape[2], device=v.device), max(k.shape[2], 1)
    read = heads % key_heads if problem.cycles_heads else heads // max(v.shape[2] // key_heads, 1)
    return [q[:, :, read], k[:, :, read], v, log_decay.exp()[..., None], beta[..., None]]


def _step(rule: Rule, state: Tensor, token: list[Tensor], u: Tensor | None) -> Tensor:
    """Change the state, and return the token's output."""
    q, k, v, decay, *others = token
    if rule.decays_by_head:
        state *= decay
        state.addcmul_(k, others[0] * (v.mT - (k * state).sum(-2, keepdim=True) if rule.corrects else v.mT))
        return (q * state).sum(-2) + (0 if u is None else u[:, None] * v[..., 0])
    change = k * v.mT
    if u is not None:
        result = (q * (state + u[:, :, None] * change)).sum(-2)
    elif rule.removes:
        a, b = others
        change += b * (a * state).sum(-2, keepdim=True)
    state.mul_(decay).add_(change)
    return result if rule.has_bonus else (q * state).sum(-2)
