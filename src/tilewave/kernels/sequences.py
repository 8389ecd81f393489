"""Device functions that find a sequence's tokens and its state, for the ops that carry a state along."""

from typing import NamedTuple

import triton
import triton.language as tl

from tilewave.kernels.addressing import Rows, clamp, entries, row_start
from tilewave.runtime.launch import ceil_div
from tilewave.runtime.sequences import SequencesSpec


class Sequences(NamedTuple):
    count: tl.tensor
    tokens: tl.tensor  # of each, or of all if they are packed
    states: tl.tensor
    offsets: Rows  # this and the next two repeat another tensor where they are absent
    slots: Rows
    kept: Rows
    packed: tl.constexpr
    slotted: tl.constexpr
    keeps_part: tl.constexpr


def sequences(spec: SequencesSpec, stand_in: Rows) -> Sequences:
    optional = spec.cu_seqlens, spec.slots, spec.kept
    tensors = (entries(tensor) or stand_in for tensor in optional)
    present = (tl.constexpr(tensor is not None) for tensor in optional)
    return Sequences(spec.count, spec.tokens, spec.states, *tensors, *present)


def most_chunks(spec: SequencesSpec, size: int) -> int:
    """The programs that `find_chunk` needs."""
    if spec.cu_seqlens:
        return spec.tokens // size + spec.count if spec.count else 0
    return spec.count * max(ceil_div(spec.tokens, size), 1)


@triton.jit
def find_tokens(batch: Sequences, sequence: tl.tensor) -> tl.tuple:
    """A sequence's index on the batch axis, its first token, and its length."""
    if batch.packed:
        first = clamp(tl.load(row_start(batch.offsets, (sequence,))), 0, batch.tokens)
        return (
            sequence * 0,
            first,
            clamp(tl.load(row_start(batch.offsets, (sequence + 1,))), first, batch.tokens) - first,
        )
    else:
        return sequence, sequence * 0, batch.tokens


@triton.jit
def find_state(batch: Sequences, sequence: tl.tensor) -> tl.tuple:
    """The index of a sequence's state, and whether it has one."""
    if batch.slotted:
        slot = tl.load(row_start(batch.slots, (sequence,)))
        return clamp(slot, 0, batch.states), (slot >= 0) & (slot < batch.states)
    else:
        return sequence, sequence >= 0


@triton.jit
def find_kept(batch: Sequences, sequence: tl.tensor, length: tl.tensor) -> tl.tensor:
    """How many of a sequence's tokens its state keeps."""
    if batch.keeps_part:
        return clamp(tl.load(row_start(batch.kept, (sequence,))), 0, length)
    else:
        return length


@triton.jit
def find_chunk(batch: Sequences, index: tl.tensor, SIZE: tl.constexpr) -> tl.tuple:
    """A sequence, and the start in it of a chunk of SIZE tokens. That may lie past its end.

    Packed sequence n has the indices from (its first token) // SIZE + n, which leaves it room with no running sum.
    """
    if batch.packed:
        begun = tl.zeros([256], tl.int32)
        for first in range(1, batch.count, 256):
            later = first + tl.arange(0, 256)
            offsets = clamp(tl.load(row_start(batch.offsets, (later,)), later < batch.count, 0), 0, batch.tokens)
            begun += ((later < batch.count) & (offsets // SIZE + later <= index)).to(tl.int32)
        sequence = tl.sum(begun)
        chunk = index - find_tokens(batch, sequence)[1] // SIZE - sequence
        return sequence, tl.where(chunk < 0, batch.tokens + 1, chunk * SIZE)
    else:
        chunks = tl.maximum(tl.cdiv(batch.tokens, SIZE), 1)
        return index // chunks, index % chunks * SIZE
