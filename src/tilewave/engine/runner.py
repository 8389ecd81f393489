"""What the engine needs of a network."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from tilewave.engine.kv_cache.block_files import BlockFiles
from tilewave.engine.kv_cache.manager import CacheManager
from tilewave.engine.limits import Limits
from tilewave.engine.request import Chunk
from tilewave.ops.prepare import SequenceTable
from tilewave.runtime.preference import Preference


class Logits(NamedTuple):
    rows: Tensor  # float32 [rows, vocabulary]: one for each chunk and each draft. The next step overwrites it.
    kept: dict[int, Tensor]  # by a chunk's index: all its logits for `keep_logits`, or its pooled states for `pooling`


class Runner(Protocol):
    """A step is `run`, then the sampler, which fills `sampled`, and then `advance`. All are only queued."""

    device: torch.device
    dtype: torch.dtype
    vocabulary: int
    preference: Preference
    limits: Limits
    runs_ahead: bool  # whether a step should be queued before the last one's tokens are read
    table: SequenceTable
    sampled: Tensor  # int32: a token for each row of logits

    @property
    def warm_up_seconds(self) -> float:
        """Spent so far on growing the KV cache, compiling kernels and capturing CUDA graphs."""

    def attention_backend(self) -> str: ...

    def cache_manager(self, prefix_cache: bool, files: BlockFiles | None) -> CacheManager | None:
        """None if the network keeps a KV cache of its own."""

    def run(self, chunks: Sequence[Chunk], propose: Callable[[], None]) -> Logits:
        """In a step with drafts, it calls `propose` once it is ready to verify them."""

    def advance(self) -> Tensor:
        """Accept drafts, and move the sequence table and the states on. Returns each chunk's count of new tokens."""


def sequence_table(limits: Limits, device: torch.device) -> SequenceTable:
    """It has a spare row for padding."""
    shapes = (limits.sequences + 1,), (limits.sequences + 1, 1 + limits.drafts)
    return SequenceTable(*(torch.zeros(shape, dtype=torch.int32, device=device) for shape in shapes))
