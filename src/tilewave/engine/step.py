"""A step that is under way on the device."""

import time
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tilewave.engine.drafting.planner import Acceptance
from tilewave.engine.logprobs import StepLogprobs
from tilewave.engine.request import Chunk, Request
from tilewave.ops.prepare import SequenceTable
from tilewave.runtime.transfers import download


class QueuedStep:
    """Its results are being copied to the host, and may be read after `wait`."""

    def __init__(self, chunks: Sequence[Chunk], device: torch.device) -> None:
        self.chunks = chunks
        self.sampled: Tensor | None = None  # a token for each row of logits
        self.counts: Tensor | None = None  # of each chunk's tokens that stand; None if there were no drafts
        self.acceptances: dict[Request, Acceptance] = {}  # which count the outcomes of its drafts
        self.logits: dict[int, Tensor] = {}  # by chunk
        self.logprobs: StepLogprobs | None = None
        self.errors: dict[Request, Exception] = {}  # of those that failed alone
        self.tokens = sum(chunk.end - chunk.start - chunk.drafts for chunk in chunks)
        self.has_prompt = self.tokens > len(chunks)
        self.is_typical = True  # whether its time says something about later steps
        self._device = device
        self._started: Any = self._mark() if self.has_prompt else None
        self._ended: Any = None
        self._drafts: tuple[Tensor, Any] | None = None

    def copy_drafts(self, table: SequenceTable) -> None:
        self._drafts = download(table.next_tokens), self._mark()

    def drafts_of(self, chunk: Chunk) -> list[int]:
        """After `copy_drafts`. It waits only for the drafts, and not for the pass that verifies them."""
        assert self._drafts
        tokens, copied = self._drafts
        if isinstance(copied, torch.cuda.Event):
            copied.synchronize()
        return tokens[chunk.request.row, 1 : 1 + chunk.drafts].tolist()

    def end(self) -> None:
        """All its work has been queued."""
        self._ended = self._mark()

    def wait(self) -> None:
        if isinstance(self._ended, torch.cuda.Event):
            self._ended.synchronize()

    def seconds(self) -> float:
        """Of a step with a prompt."""
        started, ended = self._started, self._ended
        return ended - started if isinstance(ended, float) else started.elapsed_time(ended) / 1000

    def new_tokens(self) -> dict[Request, tuple[int, list[int]]]:
        """For each request that sampled: its first row of logits, and its tokens that stand."""
        if self.sampled is None:
            return {}
        sampled = self.sampled.tolist()
        counts = [1] * len(self.chunks) if self.counts is None else self.counts.tolist()
        by_request, row = {}, 0
        for chunk, count in zip(self.chunks, counts, strict=False):
            if chunk.samples:
                by_request[chunk.request] = row, sampled[row : row + count]
            row += 1 + chunk.drafts
        return by_request

    def _mark(self) -> torch.cuda.Event | float:
        if self._device.type != "cuda":
            return time.perf_counter()
        return torch.cuda.current_stream(self._device).record_event(torch.cuda.Event(enable_timing=self.has_prompt))
