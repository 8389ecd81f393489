"""Reads bit fields into the lanes of vectors, given only where each bit lies. LLVM picks the shuffles."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import zip_longest

from tilewave.runtime.cpu import ir
from tilewave.runtime.cpu.ir import Value

Lane = Mapping[int, int]  # for some of an int32's bits, the place in memory that each comes from

_LONGEST_GAP = 12  # bytes, which cost less to load than to skip


def lane_of(places: Iterable[int], first_bit: int = 0) -> Lane:
    return dict(enumerate(places, first_bit))


def gather(address: Value, size: int, vectors: Sequence[Sequence[Lane]]) -> list[Value]:
    """int32 vectors from `size` bytes. No byte beyond them is read, and a bit that has no place is 0."""
    needed = sorted({place // 8 for vector in vectors for lane in vector for place in lane.values()})
    if size < 4:
        runs, words = [[0]], address.load("i8", size)[[byte % size for byte in range(4)]].view("i32")
    else:
        runs = _runs_of_words(needed, size)
        words = ir.concatenate([(address + run[0]).load("i32", len(run)) for run in runs])
    starts = [start for run in runs for start in run]
    homes = {start + byte: (word, 8 * start) for word, start in reversed(list(enumerate(starts))) for byte in range(4)}
    return [_vector(words, homes, vector) for vector in vectors]


def _runs_of_words(needed: Sequence[int], size: int) -> list[list[int]]:
    """The first bytes of words that cover the needed bytes, grouped into loads."""
    runs: list[list[int]] = []
    for byte in needed:
        end = runs[-1][-1] + 4 if runs else 0
        if byte < end:
            continue
        start = min(byte, size - 4)
        if runs and start >= end and (start - end) % 4 == 0 and start - end <= _LONGEST_GAP:
            runs[-1] += range(end, start + 1, 4)
        else:
            runs.append([start])
    for run in runs:  # a load of a whole register is one instruction
        end = run[0] + (4 << (len(run) - 1).bit_length())
        run += range(run[-1] + 4, end if end <= size else 0, 4)
    return runs


def _vector(words: Value, homes: Mapping[int, tuple[int, int]], lanes: Sequence[Lane]) -> Value:
    """The bits of a lane that come from one word by one shift make a term. Each lane's first terms go together."""
    terms_of_lanes = []
    for lane in lanes:
        masks: dict[tuple[int, int], int] = defaultdict(int)
        for bit, place in lane.items():
            word, first_place = homes[place // 8]
            masks[word, place - first_place - bit] |= 1 << bit
        terms_of_lanes.append([(word, shift, mask) for (word, shift), mask in masks.items()])
    result = ir.constant(0, "i32", len(lanes))
    for terms in zip_longest(*terms_of_lanes, fillvalue=(0, 0, 0)):
        indices, shifts, term_masks = zip(*terms, strict=True)
        chosen = words[indices]
        if min(shifts) >= 0:
            chosen >>= shifts
        elif max(shifts) <= 0:
            chosen <<= [-shift for shift in shifts]
        else:
            chosen = ir.intrinsic("fshr", chosen, chosen, [shift % 32 for shift in shifts])
        result |= chosen & term_masks
    return result


def flags(bits: Value, places: Sequence[int]) -> Value:
    """A flag for each byte of an int32 vector: whether its lane has the bit that `places` names for that byte."""
    lanes = range(bits.lanes)
    chosen = bits.view("i8")[[4 * lane + place // 8 for lane in lanes for place in places]]
    return (chosen & [1 << place % 8 for _ in lanes for place in places]).differs(0)
