"""The public rotary embedding."""

from torch import Tensor

from tilewave.ops.rope import eager
from tilewave.ops.rope.problem import check, table_for
from tilewave.ops.rope.spec import Rope
from tilewave.runtime.dispatch import Op

__all__ = ["Rope", "rope"]

_ROPE = Op("rope", check, {"triton": "tilewave.ops.rope.portable"}, eager.run)


def rope(
    x: Tensor,
    positions: Tensor,
    spec: Rope,
    *,
    inverse: bool = False,
    out: Tensor | None = None,
    backend: str | None = None,
) -> Tensor:
    """Rotate x [..., T, H, D] by positions [..., T], or [axes, ..., T] if `spec` has sections.

    `out=x` rotates in place. `inverse=True` undoes the rotation and the gain.
    """
    tensors = {"x": x, "positions": positions, "table": table_for(spec, x)}
    if out is not None:
        tensors["out"] = out
    return _ROPE(tensors, (spec, inverse), backend)["out"]
