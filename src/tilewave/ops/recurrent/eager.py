"""The `torch` back end of the recurrences. It has no matrix product, which a setting could turn into TF32."""

from tilewave.ops.recurrent.problem import Recurrence
from tilewave.runtime.dispatch import Tensors


def run(problem: Recurrence, tensors: Tensors) -> None:
    state, out = tensors["state_out"], tensors["out"]
    state.copy_(tensors.get("state", 0.0))
    if problem.rule == "rwkv7":
        state = state.mT  # so every state is [key, value]
    for token in range(out.shape[1]):
        q, k, v, decay, *others = (tensors[buffer.name][:, token, :, :, None].float() for buffer in problem.inputs)
        change = k * v.mT
        if problem.rule == "rwkv6":
            out[:, token] = (q * (state + tensors["u"][:, :, None] * change)).sum(-2)
        elif problem.rule == "rwkv7":
            a, b = others
            change += b * (a * state).sum(-2, keepdim=True)
        state.mul_(decay).add_(change)
        if problem.rule != "rwkv6":
            out[:, token] = (q * state).sum(-2) * problem.scale
