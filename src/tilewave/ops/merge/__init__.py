"""`merge_attention`: joins the results of attention over disjoint sets of keys."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from tilewave.errors import InvalidTypeError
from tilewave.ops.merge.problem import Merge, check
from tilewave.runtime.backends import Backend, Torch, Triton
from tilewave.runtime.dispatch import Op
from tilewave.runtime.library import Compiled
from tilewave.runtime.tensor_spec import Tensors


def _eager(problem: Merge, tensors: Tensors) -> None:
    lses = [tensors[lse.name] for lse in problem.lses]
    logits = torch.stack([*lses, tensors["sinks"].float().expand_as(lses[0])] if problem.sinks else lses)
    lse = logits.logsumexp(0)
    out = torch.zeros_like(tensors["out"], dtype=torch.float32)
    for part, part_lse in zip(problem.outs, lses, strict=True):
        weighted = tensors[part.name] * (part_lse - lse).exp()[..., None]
        out += weighted.masked_fill((part_lse == -torch.inf)[..., None], 0.0)
    tensors["out"].copy_(out)
    tensors["lse"].copy_(lse)


_BACKENDS: list[Backend] = [Triton(f"{__name__}.portable"), Torch(_eager)]
_MERGE = Op("merge_attention", check, _BACKENDS, any_length=True)


def merge_attention(
    outs: Sequence[Tensor] | Tensor,
    lses: Sequence[Tensor] | Tensor,
    *,
    sinks: Tensor | None = None,
    backend: str | None = None,
) -> tuple[Tensor, Tensor]:
    """Merge partial results, each out [..., H, Dv] with its lse [..., H], into (out, lse).

    The parts come as lists, or stacked on a first axis. Give `sinks` here or to one of the parts, not both.
    """
    if is_dynamo_compiling():
        return _COMPILED(outs, lses, sinks, backend)
    tensors: Tensors = {}
    for name, parts in (("outs", outs), ("lses", lses)):
        if not (isinstance(parts, Sequence) or (isinstance(parts, Tensor) and parts.ndim)) or len(parts) == 0:
            raise InvalidTypeError(f"{name} is {parts!r}; it must be a list of one or more tensors")
        tensors |= {f"{name}[{index}]": part for index, part in enumerate(parts)}
    if sinks is not None:
        tensors["sinks"] = sinks
    results = _MERGE(tensors, (len(outs), len(lses)), backend)
    return results["out"], results["lse"]


_COMPILED = Compiled(
    merge_attention, ("out", "lse"), lambda outs, lses, **_: tuple(p[0].new_empty(p[0].shape) for p in (outs, lses))
)
