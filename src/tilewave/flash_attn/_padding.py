"""`flash_attn.bert_padding`: from a padded batch to packed sequences, and back."""

import torch
from torch import Tensor
from torch.nn.functional import pad


def index_first_axis(input: Tensor, indices: Tensor) -> Tensor:
    return input[indices]


def index_put_first_axis(values: Tensor, indices: Tensor, first_axis_dim: int) -> Tensor:
    out = values.new_zeros(first_axis_dim, *values.shape[1:])
    out[indices] = values
    return out


def unpad_input(
    hidden_states: Tensor, attention_mask: Tensor, unused_mask: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor, int, Tensor]:
    """The kept tokens, their flat indices, the offsets of the sequences, the longest, and each one's used tokens."""
    kept = attention_mask != 0 if unused_mask is None else (attention_mask != 0) | (unused_mask != 0)
    lengths, indices = kept.sum(1), kept.flatten().nonzero()[:, 0]
    offsets = pad(lengths.cumsum(0, dtype=torch.int32), (1, 0))
    used = attention_mask.sum(1, dtype=torch.int32)
    return hidden_states.flatten(0, 1)[indices], indices, offsets, int(lengths.max()), used


def pad_input(hidden_states: Tensor, indices: Tensor, batch: int, seqlen: int) -> Tensor:
    return index_put_first_axis(hidden_states, indices, batch * seqlen).unflatten(0, (batch, seqlen))
