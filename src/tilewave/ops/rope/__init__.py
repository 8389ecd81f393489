"""The public rotary embedding."""

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from tilewave.ops.rope import eager
from tilewave.ops.rope.problem import check, place_table, table_for
from tilewave.ops.rope.spec import Rope, as_text, from_text
from tilewave.runtime.aliasing import apart_from
from tilewave.runtime.backends import Backend, Llvm, Torch, Triton
from tilewave.runtime.dispatch import Op
from tilewave.runtime.library import KINDS, Compiled, Kind

__all__ = ["Rope", "rope"]


_BACKENDS: list[Backend] = [Triton(f"{__name__}.portable"), Llvm(f"{__name__}.cpu"), Torch(eager.run)]
_ROPE = Op("rope", check, _BACKENDS, any_length=True)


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
    if is_dynamo_compiling():
        place_table(spec, x)
        return _COMPILED(x, positions, spec, inverse, out, backend)
    tensors = {"x": x, "positions": positions, "table": table_for(spec, x)}
    if out is not None:
        tensors |= {"x": apart_from(x, out, in_place=True), "out": out}
    return _ROPE(tensors, (spec, inverse), backend)["out"]


def rope_by_table(
    x: Tensor, positions: Tensor, spec: Rope, table: Tensor, backend: str | None = None, *, inverse: bool = False
) -> Tensor:
    """`rope` for a model's layer, whose `table` may give each token frequencies of its own."""
    return _ROPE({"x": x, "positions": positions, "table": table}, (spec, inverse), backend)["out"]


KINDS[Rope] = Kind("str {0}", lambda spec: (as_text(spec),), from_text)
_COMPILED = Compiled(rope, ["out"], lambda x, **_: x.new_empty(x.shape))
