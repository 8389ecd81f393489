"""Takes what the host knows of a step to the device, in one copy and always to the same addresses."""

from array import array
from collections.abc import Sequence
from functools import lru_cache, partial
from itertools import accumulate, cycle
from typing import NamedTuple

import torch
from torch import Tensor

from tilewave.engine.buckets import Shape
from tilewave.engine.kv_cache.memory import CacheMemory
from tilewave.engine.request import Chunk
from tilewave.layers.batch import Batch, Images, Pages
from tilewave.layers.cache import PAGE_SIZE
from tilewave.layers.rotary import Rotary
from tilewave.ops.advance import advance
from tilewave.ops.prepare import PageLists, Scheduled, SequenceTable, prepare
from tilewave.ops.rope.problem import host_table

_COPY_UNIT = 256  # entries, so that few views serve all steps
_ALIGNMENT = 4  # entries in 16 bytes; a field at another alignment would need another binary


class _Starts(NamedTuple):
    """Where each field begins. The lists of pages come last, so that only their used part is copied."""

    known_tokens: int
    rows: int
    starts: int
    logit_rows: int
    state_slots: int
    first_window_pages: int
    shifts: int
    cu_seqlens: int
    cu_sampled: int
    cu_pages: int
    cu_window_pages: int
    pages: int


def _sizes(tokens: int, sequences: int) -> list[int]:
    return [tokens, *[sequences] * 6, *[sequences + 1] * 4]


def _starts(tokens: int, sequences: int) -> _Starts:
    return _Starts(*accumulate((size + -size % _ALIGNMENT for size in _sizes(tokens, sequences)), initial=0))


def _padding(spare_row: int, tokens: int, sequences: int) -> tuple[_Starts, "array[int]"]:
    """The fields of a step that is all padding."""
    at = _starts(tokens, sequences)
    flat = array("i", bytes(4 * at.pages))
    for first, value in ((at.rows, spare_row), (at.state_slots, -1)):
        flat[first : first + sequences] = array("i", [value] * sequences)
    return at, flat


class Inputs:
    """Under capture, its methods stand for whichever step is uploaded before each replay."""

    def __init__(self, largest: Shape, table: SequenceTable, caches: CacheMemory) -> None:
        device = caches.device
        self._table = table
        self._padding = lru_cache(maxsize=1024)(partial(_padding, len(table.computed) - 1))
        self._has_pages = caches.block_bytes["pages"] > 0
        self._has_window = caches.window > 0
        self._rotary = rotary = caches.varying_rotary
        lists = largest.sequences * largest.pages * (self._has_pages + self._has_window)
        size = _starts(largest.tokens, largest.sequences).pages + max(lists, 1)
        self._uploaded = torch.empty(size, dtype=torch.int32, device=device)
        # The host fills one while the copy of the other may still be queued.
        staging = torch.empty(2, size, dtype=torch.int32, device="cpu", pin_memory=device.type == "cuda")
        self._staging = cycle(enumerate(memoryview(half.numpy()) for half in staging))
        self._copies = lru_cache(maxsize=1024)(partial(_leading, self._uploaded, staging))
        self._zeros = torch.zeros(largest.sequences, dtype=torch.int32, device=device)
        self._rope_table = host_table(rotary.spec).repeat(largest.tokens, 1, 1).to(device) if rotary else None
        self._fields = lru_cache(maxsize=1024)(partial(_fields, self._uploaded))

    def upload(self, chunks: Sequence[Chunk], shape: Shape) -> None:
        at, padding = self._padding(shape.tokens, shape.sequences)
        flat, tokens, sampled = padding[:], 0, 0
        for index, (request, start, end, _, in_table, drafts, *_) in enumerate(chunks):
            if not in_table:
                flat[tokens : tokens + end - start] = array("i", request.tokens[start:end])
            tokens, sampled = tokens + end - start, sampled + 1 + drafts
            flat[at.rows + index], flat[at.state_slots + index] = request.row, request.state
            flat[at.starts + index], flat[at.logit_rows + index] = -1 if in_table else start, tokens - 1
            flat[at.shifts + index] = request.shift_at(start) if request.spans else 0
            flat += request.pages[: shape.pages if self._has_pages else 0]
            flat[at.cu_seqlens + index + 1], flat[at.cu_sampled + index + 1] = tokens, sampled
            flat[at.cu_pages + index + 1] = len(flat) - at.pages
        offsets = [at.cu_seqlens, at.cu_sampled, at.cu_pages]
        if self._has_window:
            offsets.append(at.cu_window_pages)
            flat[at.cu_window_pages] = len(flat) - at.pages
            for index, (request, *_) in enumerate(chunks):
                flat += request.window_pages[: shape.pages]
                flat[at.first_window_pages + index] = request.first_window_page
                flat[at.cu_window_pages + index + 1] = len(flat) - at.pages
        for first in offsets if len(chunks) < shape.sequences else ():  # padding begins and ends where the last ends
            last = first + len(chunks)
            flat[last : first + shape.sequences + 1] = flat[last : last + 1] * (shape.sequences + 1 - len(chunks))

        half, entries = next(self._staging)
        entries[: len(flat)] = flat
        end = len(flat) + -len(flat) % _COPY_UNIT
        target, source = self._copies(half, end)
        target.copy_(source, non_blocking=target.is_cuda)
        if self._rotary and self._rope_table is not None:
            _upload_frequencies(self._rotary, chunks, self._rope_table)

    def batch(self, shape: Shape, images: Images | None = None) -> Batch:
        fields, step = self._fields(shape.tokens, shape.sequences)
        lists = [PageLists(fields["pages"], fields["cu_pages"], self._zeros[: shape.sequences])]
        if self._has_window:
            lists.append(PageLists(fields["pages"], fields["cu_window_pages"], fields["first_window_pages"]))
        prepared = [prepare(self._table, step, pages, fields["shifts"], shape.pages, PAGE_SIZE) for pages in lists]
        full, window = prepared[0], prepared[-1]
        return Batch(
            tokens=full.tokens,
            positions=full.positions,
            rope_positions=full.rope_positions,
            seq_lens=full.seq_lens,
            cu_seqlens=None if shape.query_len == 1 else step.cu_seqlens,
            max_query_len=shape.query_len or shape.tokens,
            pages=Pages(full.slots, full.block_table),
            window_pages=Pages(window.slots, window.block_table),
            state_slots=fields["state_slots"],
            kept=self._zeros[: shape.sequences] if shape.query_len > 1 else None,
            logit_rows=None if shape.query_len else fields["logit_rows"],
            rope_table=None if self._rope_table is None else self._rope_table[: shape.tokens],
            images=images,
        )

    def rows(self, shape: Shape) -> Tensor:
        """Each sequence's, in the sequence table."""
        return self._fields(shape.tokens, shape.sequences)[0]["rows"]

    def advance(self, shape: Shape, sampled: Tensor, counts: Tensor) -> None:
        fields, step = self._fields(shape.tokens, shape.sequences)
        advance(self._table, step, sampled, fields["cu_sampled"], counts)


def _leading(uploaded: Tensor, staging: Tensor, half: int, count: int) -> tuple[Tensor, Tensor]:
    return uploaded[:count], staging[half, :count]


def _fields(uploaded: Tensor, tokens: int, sequences: int) -> tuple[dict[str, Tensor], Scheduled]:
    at = _starts(tokens, sequences)
    places = zip(at._fields, at, _sizes(tokens, sequences), strict=False)
    fields = {name: uploaded[first : first + size] for name, first, size in places} | {"pages": uploaded[at.pages :]}
    return fields, Scheduled(*(fields[name] for name in Scheduled._fields))


def _upload_frequencies(rotary: Rotary, chunks: Sequence[Chunk], out: Tensor) -> None:
    tables = torch.stack(
        [
            host_table(rotary.of_token(position, chunk.request.prompt_length))
            for chunk in chunks
            for position in range(chunk.start, chunk.end)
        ]
    )
    out[: len(tables)].copy_(tables.pin_memory() if out.is_cuda else tables, non_blocking=out.is_cuda)
