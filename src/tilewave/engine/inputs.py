"""Takes what the host knows of a step to the device, in one copy and always to the same addresses."""

from array import array
from collections.abc import Sequence
from functools import lru_cache, partial
from itertools import accumulate, cycle

import torch
from torch import Tensor

from tilewave.engine.buckets import Shape
from tilewave.engine.kv_cache.memory import CacheMemory
from tilewave.engine.request import Chunk
from tilewave.layers.batch import Batch, Pages
from tilewave.layers.cache import PAGE_SIZE
from tilewave.layers.rotary import Rotary
from tilewave.ops.advance import advance
from tilewave.ops.prepare import PageLists, Scheduled, SequenceTable, prepare
from tilewave.ops.rope.problem import host_table

_COPY_UNIT = 256  # entries, so that few views serve all steps
_ALIGNMENT = 4  # entries in 16 bytes; a field at another alignment would need another binary


@lru_cache(maxsize=1024)
def _places(tokens: int, sequences: int) -> dict[str, slice]:
    """Where each field lies. The lists of pages come last, so that only their used part is copied."""
    sizes = {
        "known_tokens": tokens,
        **dict.fromkeys(["rows", "starts", "logit_rows", "state_slots", "first_window_pages"], sequences),
        **dict.fromkeys(["cu_seqlens", "cu_sampled", "cu_pages", "cu_window_pages"], sequences + 1),
    }
    places, start = {}, 0
    for name, size in sizes.items():
        places[name] = slice(start, start + size)
        start += size + -size % _ALIGNMENT
    return places | {"pages": slice(start, None)}


class Inputs:
    """Under capture, its methods stand for whichever step is uploaded before each replay."""

    def __init__(self, largest: Shape, table: SequenceTable, caches: CacheMemory) -> None:
        device = caches.device
        self._table = table
        self._spare_row = len(table.computed) - 1
        self._has_pages = caches.block_bytes["pages"] > 0
        self._has_window = caches.window > 0
        self._rotary = rotary = caches.varying_rotary
        lists = largest.sequences * largest.pages * (self._has_pages + self._has_window)
        size = _places(largest.tokens, largest.sequences)["pages"].start + max(lists, 1)
        self._uploaded = torch.empty(size, dtype=torch.int32, device=device)
        # The host fills one while the copy of the other may still be queued.
        staging = torch.empty(2, size, dtype=torch.int32, device="cpu", pin_memory=device.type == "cuda")
        self._staging = cycle(enumerate(memoryview(half.numpy()) for half in staging))
        self._copies = lru_cache(maxsize=1024)(partial(_leading, self._uploaded, staging))
        self._zeros = torch.zeros(largest.sequences, dtype=torch.int32, device=device)
        self._rope_table = host_table(rotary.spec).repeat(largest.tokens, 1, 1).to(device) if rotary else None
        self._fields = lru_cache(maxsize=1024)(partial(_fields, self._uploaded))

    def upload(self, chunks: Sequence[Chunk], shape: Shape) -> None:
        requests, padding = [chunk.request for chunk in chunks], shape.sequences - len(chunks)

        def offsets(counts: list[int], first: int = 0) -> list[int]:
            return list(accumulate(counts + [0] * padding, initial=first))

        known: list[int] = []
        for request, start, end, _, in_table, *_ in chunks:
            known += [0] * (end - start) if in_table else request.tokens[start:end]
        cu_seqlens = offsets([chunk.end - chunk.start for chunk in chunks])
        values = {
            "known_tokens": known + [0] * (shape.tokens - len(known)),
            "rows": [request.row for request in requests] + [self._spare_row] * padding,
            "starts": [-1 if chunk.in_table else chunk.start for chunk in chunks] + [0] * padding,
            "state_slots": [request.state for request in requests] + [-1] * padding,
            "cu_seqlens": cu_seqlens,
            "cu_sampled": offsets([1 + chunk.drafts for chunk in chunks]),
        }
        if not shape.query_len:
            values["logit_rows"] = [end - 1 for end in cu_seqlens[1:]]
        lists = [request.pages[: shape.pages if self._has_pages else 0] for request in requests]
        values["cu_pages"] = offsets(list(map(len, lists)))
        if self._has_window:
            lists += [request.window_pages[: shape.pages] for request in requests]
            values["cu_window_pages"] = offsets(list(map(len, lists[len(chunks) :])), values["cu_pages"][-1])
            values["first_window_pages"] = [request.first_window_page for request in requests] + [0] * padding

        half, entries = next(self._staging)
        places = _places(shape.tokens, shape.sequences)
        flat = array("i", bytes(4 * places["pages"].start))
        for name, field in values.items():
            flat[places[name]] = array("i", field)
        for listed in lists:
            flat += listed
        entries[: len(flat)] = flat
        end = len(flat) + -len(flat) % _COPY_UNIT
        target, source = self._copies(half, end)
        target.copy_(source, non_blocking=target.is_cuda)
        if self._rotary and self._rope_table is not None:
            _upload_frequencies(self._rotary, chunks, self._rope_table)

    def batch(self, shape: Shape) -> Batch:
        fields, step = self._fields(shape.tokens, shape.sequences)
        lists = [PageLists(fields["pages"], fields["cu_pages"], self._zeros[: shape.sequences])]
        if self._has_window:
            lists.append(PageLists(fields["pages"], fields["cu_window_pages"], fields["first_window_pages"]))
        prepared = [prepare(self._table, step, pages, shape.pages, PAGE_SIZE) for pages in lists]
        full, window = prepared[0], prepared[-1]
        return Batch(
            tokens=full.tokens,
            positions=full.positions,
            seq_lens=full.seq_lens,
            cu_seqlens=None if shape.query_len == 1 else step.cu_seqlens,
            max_query_len=shape.query_len or shape.tokens,
            pages=Pages(full.slots, full.block_table),
            window_pages=Pages(window.slots, window.block_table),
            state_slots=fields["state_slots"],
            kept=self._zeros[: shape.sequences] if shape.query_len > 1 else None,
            logit_rows=None if shape.query_len else fields["logit_rows"],
            rope_table=None if self._rope_table is None else self._rope_table[: shape.tokens],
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
    fields = {name: uploaded[place] for name, place in _places(tokens, sequences).items()}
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
