"""`assign`: divides a step's experts between a GPU's cache and the CPU, and picks the misses to be cached."""

from torch import Tensor

from tilewave.ops.assign import eager
from tilewave.ops.assign.problem import Assignment, Settings, check
from tilewave.runtime.backends import Backend, Torch, Triton
from tilewave.runtime.dispatch import Op

_BACKENDS: list[Backend] = [Triton(f"{__name__}.portable"), Torch(eager.run)]
_ASSIGN = Op("assign", check, _BACKENDS)


def assign(
    experts: Tensor, table: Tensor, counts: Tensor, share: float, most: int, *, backend: str | None = None
) -> Assignment:
    """`table`, int32 [2, E], has each expert's slot in the cache or -1, and then the step that last chose it.

    Of the missing experts among `experts` [T, A], so many get slots that the bus and the CPU end soonest, where the bus
    has that `share` of their joint rate; but at most `most`. Those with the most tokens go first.
    They evict the least recently used of the experts that this step does not need.
    `counts`, int64 [2], adds up the choices that were in the cache, and all.
    """
    results = _ASSIGN({"experts": experts, "table": table, "counts": counts}, Settings(share, most), backend)
    return Assignment(*(results[name] for name in Assignment._fields))
