"""`prepare`: makes a step's tokens, positions, slots and block table on the device.

With a step queued ahead, only the device knows a sequence's next tokens, and how many of its last draft were accepted.
"""

from typing import NamedTuple

from torch import Tensor

from tilewave.ops.prepare import eager
from tilewave.ops.prepare.problem import Prepared, Settings, check
from tilewave.runtime.backends import Backend, Llvm, Torch, Triton
from tilewave.runtime.dispatch import Op

_BACKENDS: list[Backend] = [Triton(f"{__name__}.portable"), Llvm(f"{__name__}.cpu"), Torch(eager.run)]
_PREPARE = Op("prepare", check, _BACKENDS)


class SequenceTable(NamedTuple):
    """What the device knows of each running sequence, after the last step in which it sampled."""

    computed: Tensor  # int32 [rows]: the tokens that the KV cache holds
    next_tokens: Tensor  # int32 [rows, 1 + drafts]: the token that was sampled last, and the draft that follows it


class Scheduled(NamedTuple):
    """What the host says of a step's B sequences. One that is only padding has no tokens."""

    rows: Tensor  # [B], in the sequence table
    starts: Tensor  # [B]: the position of the first new token, or -1 if that and the tokens are in the table
    cu_seqlens: Tensor  # [B + 1]
    known_tokens: Tensor  # [T]


class PageLists(NamedTuple):
    """Each sequence's pages, end to end, so that a step uploads no more of them than are in use."""

    pages: Tensor
    cu_pages: Tensor  # [B + 1]
    first_pages: Tensor  # [B]: the column of the block table where each list belongs


def prepare(
    table: SequenceTable,
    step: Scheduled,
    lists: PageLists,
    shifts: Tensor,
    width: int,
    page_size: int,
    *,
    backend: str | None = None,
) -> Prepared:
    """Padding gets token 0, position 0 and slot -1. The block table has `width` columns, and 0 where no page is.

    `shifts` [B] is what each sequence's RoPE positions have over its positions.
    """
    results = _PREPARE(
        table._asdict() | step._asdict() | lists._asdict() | {"shifts": shifts}, Settings(width, page_size), backend
    )
    return Prepared(*(results[name] for name in Prepared._fields))
