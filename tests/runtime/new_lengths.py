"""Calls the ops at many lengths as if a target were present, and compares what templates launch with fresh plans.

For each kind of call it prints the count of calls, and of those that were planned.
"""

import random
import sys
from contextlib import nullcontext

import torch

import tilewave as tw
from tilewave import target as targets
from tilewave.runtime import backends, dispatch
from tilewave.runtime.compat import compiler, pytorch

TARGET, STEPS = targets.named(sys.argv[1]), int(sys.argv[2])
ROPE = tw.Rope(128)

events = []
loads = []


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def indices(*shape):
    return empty(*shape, dtype=torch.int32)


def plain(argument):
    if isinstance(argument, tuple):
        return tuple(map(plain, argument))
    return plain((argument.shape, argument.strides)) if hasattr(argument, "block_shape") else repr(argument)


def load(launches, target, device):
    loads.append(launches)
    return [compiler.identity(launch, target) for launch in launches]


def allocate(shape, strides, dtype):
    events.append((shape, strides, dtype))
    return torch.empty_strided(shape, strides, dtype=dtype, device="meta")


def growing(step, draw):
    k, v = (empty(2, 8, step + 1, 128).transpose(1, 2) for _ in "kv")
    tw.attention(empty(2, 1, 32, 128), k, v, causal=True)


def masked(step, draw):
    keys = step + 2
    k, v = (empty(3, keys, 2, 64) for _ in "kv")
    tw.attention(empty(3, 1, 8, 64), k, v, mask=empty(3, 1, 1, keys, dtype=torch.bool), return_lse=True)


def prompts(step, draw):
    tokens = draw(1, 9000)
    q, k, v = (empty(1, tokens, heads, 128) for heads in (32, 8, 8))
    tw.attention(q, k, v, causal=True, window=(draw(1, 9000), 0))


def batches(step, draw, format=None):
    batch, longest = draw(1, 64), draw(1, 700)
    k, v = (
        tw.QTensor.zeros((999, 16, 8, 128), format, device="meta") if format else empty(999, 16, 8, 128) for _ in "kv"
    )
    places = indices(batch, draw(1, 500)), indices(batch), indices(batch + 1)
    tw.paged_attention(empty(batch - 1 + longest, 32, 128), k, v, *places, max_q_len=longest)


def quantized_batches(step, draw):
    batches(step, draw, "q8_0")


def writes(step, draw):
    tokens = draw(0, 3000)
    q, k, v = empty(tokens, 48, 128).split([32, 8, 8], 1)
    tw.rope_and_write_kv(
        q, k, v, indices(tokens), ROPE, empty(999, 16, 8, 128), empty(999, 16, 8, 128), indices(tokens)
    )


def rotations(step, draw):
    batch, tokens = draw(1, 9), draw(0, 3000)
    tw.rope(empty(batch, tokens, 32, 128), indices(batch, tokens), ROPE)


def merges(step, draw):
    tokens = draw(0, 3000)
    tw.merge_attention(empty(3, tokens, 32, 128), empty(3, tokens, 32, dtype=torch.float32))


def anything(step, draw):
    """Often wrong, and then the error must be the same."""

    def mostly(size):
        return size if draw(0, 15) else draw(0, 70)

    batch, queries, keys, heads, size = draw(1, 3), draw(0, 70), draw(0, 2 ** draw(1, 23)), draw(1, 2), 32 * draw(1, 3)
    q, k = empty(mostly(batch), queries, mostly(4), size), empty(batch, keys, heads, mostly(size) + 8)[..., : size + 8]
    tw.attention(q, k[..., :size], empty(batch, mostly(keys), heads, size), num_splits=mostly(3) or 300)


def outcome(call, step):
    events.clear()
    try:
        call(step, random.Random(step).randint)
    except tw.TilewaveError as error:
        return repr(error)
    return list(events)


backends.kernel_target = lambda *_: TARGET
compiler.load = load
compiler.starter = lambda binary: (
    lambda grid, stream, arguments: lambda: events.append((binary, grid, plain(arguments)))
)
torch.cuda.device = lambda _: nullcontext()
pytorch.current_device, pytorch.current_stream, pytorch.empty_on_current_device = lambda: None, lambda _: 0, allocate

for call in (growing, masked, prompts, batches, quantized_batches, writes, rotations, merges, anything):
    planned, got = 0, []
    for step in range(STEPS):
        loads.clear()
        got.append(outcome(call, step))
        planned += bool(loads)
    layout, dispatch._layout = dispatch._layout, lambda *_: None  # which nothing is remembered for
    for step in range(STEPS):
        assert got[step] == outcome(call, step), (call.__name__, step)
    dispatch._layout = layout
    print(call.__name__, sum(isinstance(own, list) for own in got), planned)
