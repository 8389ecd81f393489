"""`advance`: accepts each sequence's draft as far as the sampled tokens match it, and moves the sequence on.

Every token is sampled from the model's own logits, so a draft changes the count of a step's tokens and nothing else.
"""

from torch import Tensor

from tilewave.ops.advance import eager
from tilewave.ops.advance.problem import check
from tilewave.ops.prepare import Scheduled, SequenceTable
from tilewave.runtime.backends import Backend, Llvm, Torch, Triton
from tilewave.runtime.dispatch import Op

_BACKENDS: list[Backend] = [Triton(f"{__name__}.portable"), Llvm(f"{__name__}.cpu"), Torch(eager.run)]
_ADVANCE = Op("advance", check, _BACKENDS)


def advance(
    table: SequenceTable,
    step: Scheduled,
    sampled: Tensor,
    cu_sampled: Tensor,
    counts: Tensor,
    *,
    backend: str | None = None,
) -> Tensor:
    """Sequence b has `sampled[cu_sampled[b]:cu_sampled[b + 1]]`: one token, and one more for each that it drafted.

    `counts` [B] gets how many of those stand. Padding has none.
    """
    tensors = table._asdict() | {"rows": step.rows, "starts": step.starts, "cu_seqlens": step.cu_seqlens}
    tensors |= {"sampled": sampled, "cu_sampled": cu_sampled, "counts": counts}
    return _ADVANCE(tensors, None, backend)["counts"]
