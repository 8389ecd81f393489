"""`fetch`: copies the experts that the device names from one block of memory to another. Either may be the host's."""

from torch import Tensor

from tilewave.ops.fetch import eager
from tilewave.ops.fetch.problem import check
from tilewave.runtime.backends import Backend, Torch, Triton
from tilewave.runtime.dispatch import Op

_BACKENDS: list[Backend] = [Triton(f"{__name__}.portable"), Torch(eager.run)]
_FETCH = Op("fetch", check, _BACKENDS)


def fetch(
    source: Tensor,
    target: Tensor,
    planes: Tensor,
    rows: Tensor,
    target_rows: Tensor,
    alignment: int,
    *,
    backend: str | None = None,
) -> Tensor:
    """In every plane, copy each of `rows` that is not -1 to its place among `target_rows`. Returns `target`.

    Both blocks are bytes. `planes`, int64 [P, 5], has a plane's start and its rows' stride in the source, the same in
    the target, and the size of its rows, all in units of `alignment` bytes.
    """
    tensors = {"source": source, "target": target, "planes": planes, "rows": rows, "target_rows": target_rows}
    return _FETCH(tensors, alignment, backend)["target"]
