"""`convolve`: the short causal convolution of each channel, which goes before a recurrence."""

from torch import Tensor

from tilewave.ops.convolve import eager
from tilewave.ops.convolve.problem import Settings, check
from tilewave.runtime.backends import Backend, Llvm, Torch, Triton
from tilewave.runtime.dispatch import Op

_BACKENDS: list[Backend] = [Triton(f"{__name__}.portable"), Llvm(f"{__name__}.cpu"), Torch(eager.run)]
_CONVOLVE = Op("convolve", check, _BACKENDS)


def convolve(
    x: Tensor,
    weight: Tensor,
    state: Tensor,
    *,
    bias: Tensor | None = None,
    cu_seqlens: Tensor | None,
    state_slots: Tensor,
    kept: Tensor | None = None,
    silu: bool = False,
    unit_heads: tuple[int, int] = (0, 0),
    backend: str | None = None,
) -> Tensor:
    """x [B, T, C] by `weight` [W, C], whose last row is for the token itself, plus `bias` [C].

    `state`, float32 [slots, W - 1, C], holds each sequence's last tokens, and is brought up to date: with `kept`, by
    only that many tokens of each. `unit_heads` is the count and size of the leading heads that are scaled to length 1.
    The op just before must have written neither the state nor the sequences' places, which are read while it ends.
    """
    tensors = {"x": x, "weight": weight, "state": state, "state_slots": state_slots}
    tensors |= {
        name: tensor
        for name, tensor in (("bias", bias), ("cu_seqlens", cu_seqlens), ("kept", kept))
        if tensor is not None
    }
    return _CONVOLVE(tensors, Settings(silu, *unit_heads), backend)["out"]
