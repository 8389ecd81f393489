"""Takes a step's tokens, positions, slots and tables to the device, in one copy and always to the same addresses."""

from collections.abc import Sequence
from itertools import cycle
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from tilewave.engine.buckets import Shape
from tilewave.engine.request import Chunk
from tilewave.engine.runner import Layout
from tilewave.layers.batch import Batch, Pages
from tilewave.layers.cache import PAGE_SIZE
from tilewave.layers.rotary import Rotary
from tilewave.ops.rope.problem import host_table

_ALIGNMENT = 4  # entries in 16 bytes; a field at another alignment would need another binary
_MOST_VIEWS = 1024


class _Fields(NamedTuple):
    """Each field's place, or its view."""

    known_tokens: Any
    token_sources: Any  # where each token is, counted from the start of the buffer: sampled there, or known
    positions: Any
    seq_lens: Any
    cu_seqlens: Any
    logit_rows: Any
    state_slots: Any
    slots: Any
    window_slots: Any
    block_table: Any
    window_table: Any


def _places(shape: Shape, layout: Layout) -> _Fields:
    tokens, sequences, table, slides = shape.tokens, shape.sequences, shape.sequences * shape.pages, layout.window > 0
    sizes = [tokens] * 3 + [sequences, sequences + 1, sequences, sequences * layout.has_states]
    sizes += [tokens, tokens * slides, table, table * slides]
    places, start = [], 0
    for size in sizes:
        places.append(slice(start, start + size))
        start += size + -size % _ALIGNMENT
    return _Fields(*places)


class Inputs:
    """The device's buffer begins with `sampled`, the last step's tokens, so that a step can take them from there."""

    def __init__(self, largest: Shape, layout: Layout, device: torch.device) -> None:
        size = _places(largest, layout).window_table.stop
        self._layout = layout
        self._start = largest.sequences + -largest.sequences % _ALIGNMENT
        self._buffer = torch.zeros(self._start + size, dtype=torch.int32, device=device)
        self.sampled = self._buffer[: self._start]
        # The host fills one while the copy of the other may still be queued.
        staging = torch.zeros(2, size, dtype=torch.int32, device="cpu", pin_memory=device.type == "cuda")
        self._staging = staging
        self._halves = cycle((0, 1))
        self._views: dict[tuple[Shape, int], tuple[_Fields, Tensor, Tensor]] = {}
        rotary = layout.varying_rotary
        self._rope_table = host_table(rotary.spec).repeat(largest.tokens, 1, 1).to(device) if rotary else None

    def upload(self, chunks: Sequence[Chunk], shape: Shape) -> None:
        fields, staged, uploaded = self._stage(shape, next(self._halves))
        first = 0
        for row, (request, start, end, _) in enumerate(chunks):
            if end - start == 1:  # for one token, NumPy's calls would cost more than they do
                known = start < len(request.tokens)
                fields.known_tokens[first] = request.tokens[start] if known else 0
                fields.token_sources[first] = self._start + first if known else request.row
                fields.positions[first] = start
            else:
                own, positions = slice(first, first + end - start), np.arange(start, end)
                fields.known_tokens[own] = request.tokens[start:end]
                fields.token_sources[own] = positions + (self._start + first - start)
                fields.positions[own] = positions
            _locate(request.pages, start, end, fields.block_table[row], fields.slots, first)
            if self._layout.window:
                _locate(request.window_pages, start, end, fields.window_table[row], fields.window_slots, first)
            if self._layout.has_states:
                fields.state_slots[row] = request.state
            fields.cu_seqlens[row] = first
            first += end - start
            fields.seq_lens[row] = end
            fields.logit_rows[row] = first - 1
        fields.cu_seqlens[len(chunks) :] = first
        if first < shape.tokens or len(chunks) < shape.sequences:
            fields.token_sources[first:] = fields.positions[first:] = 0
            fields.slots[first:] = fields.window_slots[first:] = fields.state_slots[len(chunks) :] = -1
            fields.seq_lens[len(chunks) :] = fields.logit_rows[len(chunks) :] = 0
        uploaded.copy_(staged, non_blocking=uploaded.is_cuda)
        if self._layout.varying_rotary and self._rope_table is not None:
            _upload_frequencies(self._layout.varying_rotary, chunks, self._rope_table)

    def _stage(self, shape: Shape, half: int) -> tuple[_Fields, Tensor, Tensor]:
        """The fields on the host, and all of them as one tensor on the host and on the device."""
        if (shape, half) not in self._views:
            if len(self._views) >= _MOST_VIEWS:
                self._views.clear()
            places = _places(shape, self._layout)
            staged = self._staging[half, : places.window_table.stop]
            fields = _with_tables(_Fields(*(staged.numpy()[place] for place in places)), shape)
            self._views[shape, half] = fields, staged, self._buffer[self._start :][: len(staged)]
        return self._views[shape, half]

    def batch(self, shape: Shape) -> Batch:
        """The step that was last uploaded. Under capture, whichever is uploaded before each replay."""
        uploaded = self._buffer[self._start :]
        fields = _with_tables(_Fields(*(uploaded[place] for place in _places(shape, self._layout))), shape)
        return Batch(
            tokens=select_rows(self._buffer, fields.token_sources),
            positions=fields.positions,
            seq_lens=fields.seq_lens,
            cu_seqlens=None if shape.decodes else fields.cu_seqlens,
            pages=Pages(fields.slots, fields.block_table),
            window_pages=Pages(fields.window_slots, fields.window_table),
            state_slots=fields.state_slots,
            logit_rows=None if shape.decodes else fields.logit_rows,
            rope_table=None if self._rope_table is None else self._rope_table[: shape.tokens],
        )


def _with_tables(fields: _Fields, shape: Shape) -> _Fields:
    full, window = (own.reshape(len(own) // shape.pages, shape.pages) for own in fields[-2:])
    return fields._replace(block_table=full, window_table=window)


def _locate(pages: Sequence[int], start: int, end: int, row: Any, slots: Any, first: int) -> None:
    """Fill a sequence's row of a block table, and its new tokens' slots from `first` on."""
    row[: len(pages)] = pages[: len(row)]
    if end - start == 1:
        slots[first] = pages[start // PAGE_SIZE] * PAGE_SIZE + start % PAGE_SIZE
    else:
        positions = np.arange(start, end)
        slots[first : first + end - start] = row[positions // PAGE_SIZE] * PAGE_SIZE + positions % PAGE_SIZE


def _upload_frequencies(rotary: Rotary, chunks: Sequence[Chunk], out: Tensor) -> None:
    tables = torch.stack(
        [
            host_table(rotary.of_token(position, request.prompt_length))
            for request, start, end, _ in chunks
            for position in range(start, end)
        ]
    )
    out[: len(tables)].copy_(tables.pin_memory() if out.is_cuda else tables, non_blocking=out.is_cuda)


def select_rows(source: Tensor, rows: Tensor) -> Tensor:
    """On the meta device, `index_select` would spend seconds importing PyTorch's compiler."""
    return source.new_empty(len(rows), *source.shape[1:]) if source.is_meta else source.index_select(0, rows)
