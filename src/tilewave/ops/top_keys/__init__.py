"""`top_keys`: an indexer's choice of the tokens that each query attends to."""

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from tilewave.ops.top_keys import eager
from tilewave.ops.top_keys.problem import check, check_values
from tilewave.runtime.backends import Backend, Llvm, Torch, Triton
from tilewave.runtime.dispatch import Op
from tilewave.runtime.library import Compiled

_BACKENDS: list[Backend] = [Triton(f"{__name__}.portable"), Llvm(f"{__name__}.cpu"), Torch(eager.run)]
_TOP_KEYS = Op("top_keys", check, _BACKENDS, check_values)


def top_keys(
    q: Tensor,
    index: Tensor,
    block_table: Tensor,
    sequences: Tensor,
    positions: Tensor,
    count: int,
    *,
    block_size: int = 1,
    weights: Tensor | None = None,
    backend: str | None = None,
) -> Tensor:
    """The `slots` for `sparse_attention`, int32 [T, (count + 1) * block_size - 1].

    `index` [pages, blocks of a page, D] has a key for each block of tokens. Its score for q [T, H, D] is the sum over
    the heads of relu(q . key), times any `weights` [T, H]. Query t lies at `positions[t]` of the sequence with pages
    `block_table[sequences[t]]`. It gets the `count` best of the blocks that are complete by then, in their order, then
    the tokens since the last one, and then -1.
    """
    if is_dynamo_compiling():
        return _COMPILED(q, index, block_table, sequences, positions, count, block_size, weights, backend)
    tensors = {"q": q, "index": index, "block_table": block_table, "sequences": sequences, "positions": positions}
    if weights is not None:
        tensors["weights"] = weights
    return _TOP_KEYS(tensors, (count, block_size), backend)["out"]


_COMPILED = Compiled(
    top_keys,
    ["out"],
    lambda q, count, block_size, **_: q.new_empty(q.shape[0], (count + 1) * block_size - 1, dtype=torch.int32),
)
