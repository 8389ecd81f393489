"""Which of a GGUF file's keys could change the arithmetic. Each of those must be read, or the file is refused."""

import re
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

# Ollama's converter has its own names for these.
ALIASES = {
    "rope.global.freq_base": "rope.freq_base",
    "rope.local.freq_base": "rope.freq_base_swa",
    "rope.scaling.beta_fast": "rope.scaling.yarn_beta_fast",
    "rope.scaling.beta_slow": "rope.scaling.yarn_beta_slow",
    "rope.scaling.extrapolation_factor": "rope.scaling.yarn_ext_factor",
}

_HARMLESS = re.compile(
    "|".join(
        [
            # These repeat what the tensors' shapes say.
            r"vocab_size|attention\.value_length(_swa)?|\w*feed_forward_length|embedding_length_out",
            # These describe the training, or a use other than generating text.
            r"rope\.scaling\.finetuned|pooling_type|classifier\..*|.*token_id",
            # These matter only for images and sound.
            r"rope\.(dimension_sections|mrope_\w+)|mrope_sections|n_deepstack_layers|(vision|audio|mm)\..*",
            # These are read wherever the model has such a norm or such a scaling.
            r"attention\.layer_norm_epsilon|rope\.scaling\.yarn_(beta_fast|beta_slow|truncate|attn_factor)",
        ]
    )
)
_NEUTRAL_AT_ONE = re.compile(r"attention\.causal|expert_gating_func|expert_group_\w*count|.*(scale|factor)")
_DESCRIPTIVE = ("general.", "tokenizer.", "split.", "quantize.")
_TRANSFORM = re.compile(r"^adapter\.|hadamard|rotat|transform(?!ers)|permut|smooth", re.IGNORECASE)


def unread(keys: Mapping[str, Any], read: Collection[str]) -> list[str]:
    """Of an architecture's own keys. One at its neutral value asks for nothing."""
    others = (name for name in keys if name not in read and not _HARMLESS.fullmatch(name))
    return sorted(name for name in others if not np.array_equal(keys[name], int(bool(_NEUTRAL_AT_ONE.fullmatch(name)))))


def foreign(metadata: Mapping[str, Any], architecture: str, tensors: Collection[str]) -> list[str]:
    """Publishers add notes under names of their own. Those that name a transform, or a tensor, are no mere notes."""

    def names_a_tensor(value: Any) -> bool:
        return any(
            isinstance(name, str) and name in tensors for name in (value if isinstance(value, list) else [value])
        )

    others = (key for key in metadata if not key.startswith((f"{architecture}.", *_DESCRIPTIVE)))
    return sorted(key for key in others if _TRANSFORM.search(key) or names_a_tensor(metadata[key]))
