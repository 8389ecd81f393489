"""What every layer is told about a step."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from functools import partial
from typing import Literal, NamedTuple, Protocol

import torch
from torch import Tensor

from tilewave.runtime.tensor_spec import Tensors


class Pages(NamedTuple):
    slots: Tensor  # [T]: where the KV cache keeps each token
    block_table: Tensor  # [B, pages]


class Commit(Protocol):
    """An op that moves recurrent states on by the first `kept` of each sequence's tokens, or by all."""

    def __call__(self, *, kept: Tensor | None) -> Tensor: ...


TwoWay = Literal["all layers", "sliding layers"] | None  # where an image's tokens also see its later ones


class Run(NamedTuple):
    """Tokens of one image."""

    rows: slice  # of the step
    sequence: int
    end: int  # in that sequence
    planes: Tensor  # [planes, tokens, hidden_size]: its embeddings, and what is added after each of the first layers


class Images(NamedTuple):
    """A step that has these runs with no graph."""

    runs: list[Run]
    two_way: TwoWay
    axes: Callable[[int], Tensor] | None  # [3, T]: what each axis adds to the first position of a token's block


@dataclass(frozen=True)
class Batch:
    """T new tokens of B sequences, end to end. Padding has slot -1, and belongs to no sequence."""

    tokens: Tensor  # [T]
    positions: Tensor  # [T]
    rope_positions: Tensor  # [T], which fall behind those after an image with positions on several axes
    seq_lens: Tensor  # [B], the new tokens included
    cu_seqlens: Tensor | None  # [B + 1]; None if each sequence has one token
    max_query_len: int
    pages: Pages
    window_pages: Pages  # of sliding layers.
    state_slots: Tensor  # [B], of recurrent layers
    kept: Tensor | None  # [B], zeros, in a step with drafts: the states wait for `commits`
    logit_rows: Tensor | None  # [B]: each sequence's last token; None if every token has logits
    rope_table: Tensor | None  # [T, 2, pairs], where frequencies vary with a sequence's length
    images: Images | None = None
    schedules: dict[Hashable, Tensors] = field(default_factory=dict)  # what layers of one kind work out once a step
    carried: dict[str, Tensor] = field(default_factory=dict)  # what a layer leaves for later ones
    commits: list[Commit] = field(default_factory=list)  # to call once the accepted tokens are known

    def recur(self, op: Callable[..., Tensor]) -> Tensor:
        """Run an op that carries a state. With drafts it runs again later, so no copy of the state is needed."""
        commit = partial(op, cu_seqlens=self.cu_seqlens, state_slots=self.state_slots)
        if self.kept is not None:
            self.commits.append(commit)
        return commit(kept=self.kept)

    def sequence_of_each_token(self) -> Tensor:
        """[T]. That of padding is the last."""
        if not (step := self.schedules.setdefault("sequences", {})):
            step[""] = torch.arange(len(self.tokens), dtype=torch.int32, device=self.tokens.device)
            if self.cu_seqlens is not None:
                step[""] = torch.bucketize(step[""], self.cu_seqlens[1:-1], out_int32=True, right=True)
        return step[""]

    def with_images(self, x: Tensor, layers: int = 0) -> Tensor:
        """x [T, hidden_size] after that many layers, which is changed in place."""
        for rows, _, _, planes in self.images.runs if self.images else ():
            if layers < len(planes):
                x[rows] = planes[layers].to(x.device) + (x[rows] if layers else 0)
        return x

    def by_sequence(self, x: Tensor) -> Tensor:
        """[T, ...] as the recurrences take it."""
        return x.unsqueeze(1 if self.cu_seqlens is None else 0)
