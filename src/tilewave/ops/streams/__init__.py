"""`read_streams`: mixes a few tokens' residual streams into a layer's input, through gates of low rank."""

from collections.abc import Sequence

from torch import Tensor

from tilewave.formats.qtensor import Stored, each_plane, unwrapped
from tilewave.ops.linear.problem import weight_name
from tilewave.ops.streams import eager
from tilewave.ops.streams.problem import check
from tilewave.runtime.backends import Backend, Torch, Triton
from tilewave.runtime.dispatch import Op

_BACKENDS: list[Backend] = [Triton(f"{__name__}.portable"), Torch(eager.run)]
_READ = Op("read_streams", check, _BACKENDS)


def read_streams(
    streams: Tensor,
    norm: Tensor,
    epsilon: float,
    down: Sequence[Stored],
    up: Stored,
    *,
    output: Tensor | None = None,
    shares: Tensor | None = None,
    backend: str | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """The streams [T, S, D] after any `output` is added, the input [T, D], and the shares. `problem.Read` has the rest.

    It reads the weights once for each token, so beyond a few tokens the matmuls are faster.
    """
    tensors = {"streams": streams, "norm": norm, "up": unwrapped(up)}
    for index, weight in enumerate(down):
        tensors[weight_name(index)] = unwrapped(each_plane(weight, lambda plane: plane.unflatten(1, (len(norm), -1))))
    if output is not None and shares is not None:
        tensors |= {"output": output, "shares": shares}
    results = _READ(tensors, (len(down), epsilon), backend)
    return results.get("written", streams), results["out"], results["next_shares"]
