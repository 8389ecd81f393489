"""transformers' masks as options of `attention`, so that an ordinary batch never has one of queries x keys."""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers import masking_utils

from tilewave.errors import FallbackWarning
from tilewave.runtime.compat.mask_functions import conditions
from tilewave.runtime.compat.pytorch import ValuelessTensor

_BUILT = "this model computes with its attention mask, so that is built in full, and may bypass tilewave's attention"


class Described(ValuelessTensor):
    """A mask [B, 1, Sq, Sk] that holds no values, only the `options` that mean the same.

    A model that computes with its mask gets eager attention's values at that moment, and so stays right.
    """

    options: dict[str, Any]  # with "cu_seqlens" for packed sequences
    build: Callable[[], Tensor]
    built: Tensor | None = None

    def values_now(self) -> Tensor:
        if self.built is None:
            warnings.warn(_BUILT, FallbackWarning, stacklevel=1)
            self.built = self.build().contiguous()
        return self.built

    def describes(self, batch: int, queries: int, keys: int, *, biased: bool) -> bool:
        """Whether the options will do. Once there are values, the model may have changed them."""
        fits = self.shape == (batch, 1, queries, keys) and not (biased and "cu_seqlens" in self.options)
        return fits and self.built is None


def make_mask(batch_size: int, q_length: int, kv_length: int, **given: Any) -> Tensor | None:
    """The function that transformers calls once for each pass and kind of layer."""
    sizes = {"batch_size": batch_size, "q_length": q_length, "kv_length": kv_length}
    # Compiled code, such as the decode step of a static cache, takes plain tensors and cannot wait for their values.
    plain = torch.compiler.is_compiling() or (q_length == 1 and not given.get("allow_is_causal_skip", True))
    options = None if plain else _rules(given.get("mask_function", masking_utils.causal_mask_function))
    if options is None:
        return masking_utils.sdpa_mask(**sizes, **given)

    device, q_offset, kv_offset = given.get("device", "cpu"), given.get("q_offset", 0), given.get("kv_offset", 0)
    if isinstance(q_offset, Tensor):  # a static cache's own counter, which is about to change
        q_offset = given["q_offset"] = q_offset.clone()
    if (padding := masking_utils.prepare_padding_mask(given.get("attention_mask"), kv_length, kv_offset)) is not None:
        options |= _padding(padding[:, kv_offset : kv_offset + kv_length].bool().expand(batch_size, -1))
    position = q_offset - kv_offset
    if isinstance(position, Tensor) or position != kv_length - q_length or "seq_lens" in options:
        options["q_start"] = torch.zeros(batch_size, dtype=torch.int64, device=device) + position

    mask = Described((batch_size, 1, q_length, kv_length), given.get("dtype", torch.float32), torch.device(device))
    mask.options = options
    mask.build = partial(masking_utils.eager_mask, **sizes, **given | {"allow_is_bidirectional_skip": False})
    return mask


def _rules(function: Any) -> dict[str, Any] | None:
    """The options that a mask function amounts to, or None if there are none."""
    options: dict[str, Any] = {}
    for maker, held in conditions(function):
        if maker == "causal_mask_function":
            options["causal"] = True
        elif maker == "sliding_window_overlay" and "window" not in options and held["sliding_window"] > 0:
            options["window"] = (held["sliding_window"] - 1, -1)
        elif maker == "sliding_window_bidirectional_overlay" and "window" not in options:
            options["window"] = (held["sliding_window"],) * 2
        elif maker == "packed_sequence_mask_function" and "cu_seqlens" not in options:
            numbers = held["packed_sequence_mask"]
            begins = pad(numbers.diff() != 0, (1, 0), value=True).flatten()
            options["cu_seqlens"] = pad(begins, (0, 1), value=True).nonzero()[:, 0]
        elif maker != "bidirectional_mask_function":
            return None
    return options


def _padding(visible: Tensor) -> dict[str, Tensor]:
    """Options for keys [B, Sk]. Padding at the ends becomes bounds, and only a gap needs a mask, of one row."""
    if visible.all():
        return {}
    first, count = visible.byte().argmax(1), visible.sum(1)
    keys = torch.arange(visible.shape[1], device=visible.device)
    if torch.equal(visible, (keys >= first[:, None]) & (keys < (first + count)[:, None])):
        return {"kv_start": first, "seq_lens": first + count}
    return {"mask": visible[:, None, None]}
