"""Orders of channels in which NVIDIA's `mma` takes decoded blocks from the lanes that loaded them.

A matmul may take its channels in any order, and in these Triton needs no trip through shared memory. Q is dealt as K
is, and the output is gathered back.
"""

import triton
import triton.language as tl

KEY_LANES, VALUE_LANES = tl.constexpr(4), tl.constexpr(8)  # that share a key


@triton.jit
def keys(k: tl.tensor) -> tl.tensor:
    """[keys, channels] as [channels, keys]: four channels from each lane's run in turn."""
    runs = k.reshape(k.shape[0], KEY_LANES, k.shape[1] // (4 * KEY_LANES), 4)
    return runs.permute(2, 1, 3, 0).reshape(k.shape[1], k.shape[0])


@triton.jit
def values(v: tl.tensor) -> tl.tensor:
    """[keys, channels], with one channel from each lane's run in turn."""
    return v.reshape(v.shape[0], VALUE_LANES, v.shape[1] // VALUE_LANES).permute(0, 2, 1).reshape(v.shape)


@triton.jit
def gathered(summed: tl.tensor) -> tl.tensor:
    """Sums of `values`, with their channels back in order."""
    by_turn = summed.reshape(summed.shape[0], summed.shape[1] // VALUE_LANES, VALUE_LANES)
    return by_turn.permute(0, 2, 1).reshape(summed.shape)
