"""A model in GGUF: one file or its shards, on disk or on Hugging Face."""

import re
from dataclasses import replace
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from tilewave.errors import ModelError, TilewaveError
from tilewave.formats.qtensor import QTensor
from tilewave.formats.table import Format
from tilewave.models import config as configs
from tilewave.models.checkpoint import download
from tilewave.models.gguf import header, vocabulary
from tilewave.models.text import Tokenizer
from tilewave.ops.rope import Rope

ARCHITECTURES = ("llama", "qwen2", "qwen3")  # Mistral's files say llama

_SHARD = re.compile(r"(.*)-\d{5}-of-(\d{5})\.gguf")
_FREQUENCY_FACTORS = "rope_freqs.weight"
_NAMES = {
    "token_embd": "model.embed_tokens",
    "output_norm": "model.norm",
    "output": "lm_head",
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
    "attn_output": "self_attn.o_proj",
    "ffn_norm": "post_attention_layernorm",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
}
_SIZES = {
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
}


def from_hub(repository: str, quant: str) -> Path:
    """The file of a repository whose name ends in `quant`, in any letter case."""
    if not re.fullmatch(r"[\w.-]+", quant):
        raise ModelError(f"{quant!r} names no quantization; give one such as {repository}:Q4_K_M")
    ending = "*[-._]" + "".join(
        f"[{letter.lower()}{letter.upper()}]" if letter.isalpha() else letter for letter in quant
    )
    patterns = [f"{ending}.gguf", f"{ending}-?????-of-?????.gguf"]
    folder = download(repository, patterns, ignored=["*mmproj*"])
    found = [path for path in folder.rglob("*.gguf") if any(fnmatchcase(path.name, pattern) for pattern in patterns)]
    found = [path for path in found if "mmproj" not in path.name]
    if not found:
        raise ModelError(f"{repository} has no GGUF file whose name ends in {quant}")
    return min(found, key=lambda path: (len(path.name), path.name))


class GgufFile:
    def __init__(self, path: Path, mmap: bool) -> None:
        self._mmap, self.description = mmap, str(path)
        shard = _SHARD.fullmatch(path.name)
        count = int(shard[2]) if shard else 1
        names = (
            [f"{shard[1]}-{n:05}-of-{count:05}.gguf" for n in range(1, count + 1)] if shard and count else [path.name]
        )
        for name in names:
            if not path.with_name(name).is_file():
                raise ModelError(
                    f"{path.with_name(name)} is missing" + (f": the model has {count} shards" if shard else "")
                )
        headers = [header.read(path.with_name(name)) for name in names]
        self.metadata = headers[0][0]
        if (declared := str(self.metadata.get("split.count", 0))) not in ("0", str(len(names))):
            raise ModelError(f"{path} is one of {declared:.9} shards; name them NAME-00001-of-0000N.gguf and so on")
        self._entries = {_renamed(name): entry for _, entries in headers for name, entry in entries.items()}
        try:
            self.config = self._config()
        except (TilewaveError, TypeError, ValueError, ZeroDivisionError) as error:
            raise ModelError(f"{path}: {str(error).removeprefix('config.json: ')}") from None

    def open(self) -> dict[str, tuple[list[int], Format]]:
        return {name: (e.shape, e.format) for name, e in self._entries.items() if name != _FREQUENCY_FACTORS}

    def read(self, name: str, device: torch.device) -> QTensor:
        entry = self._entries[name]
        raw: Any
        try:
            if self._mmap:  # a map of this tensor alone, so that its pages are let go after it
                raw = np.memmap(entry.path, np.uint8, "c", entry.start, entry.size)
            else:
                raw = np.fromfile(entry.path, np.uint8, entry.size, offset=entry.start)
            return QTensor.from_ggml(torch.from_numpy(raw).to(device), entry.format.name, entry.shape)
        except (OSError, ValueError) as error:
            raise ModelError(f"{name} cannot be read from {entry.path}: {error}") from None

    def tokenizer(self) -> Tokenizer:
        return Tokenizer(
            self.description, partial(vocabulary.build, self.metadata), vocabulary.stop_tokens(self.metadata)
        )

    def _config(self) -> configs.Config:
        kind = self.metadata.get("general.architecture")
        if not isinstance(kind, str) or kind not in ARCHITECTURES:
            raise ModelError(f"the architecture is {kind!r:.40}; tilewave runs {', '.join(ARCHITECTURES)}")
        own = {key.removeprefix(f"{kind}."): value for key, value in self.metadata.items()}
        if own.get("expert_count"):
            raise ModelError("the model is a mixture of experts, which tilewave does not run")
        if "model.embed_tokens.weight" not in self._entries:
            raise ModelError("the tensor token_embd.weight is missing")
        source = {theirs: own[ours] for ours, theirs in _SIZES.items() if ours in own}
        source["vocab_size"] = self._entries["model.embed_tokens.weight"].shape[0]
        config = configs.from_transformers(
            source | {"model_type": kind, "tie_word_embeddings": "lm_head.weight" not in self._entries}
        )
        return replace(config, fixed_rope=self._rope(kind, own, config))

    def _rope(self, kind: str, own: dict[str, Any], config: configs.Config) -> Rope:
        scaling = own.get("rope.scaling.type", "linear")
        if scaling not in ("none", "linear", "yarn"):
            raise ModelError(f"the RoPE scaling is {scaling!r:.40}; tilewave reads none, linear and yarn from GGUF")
        stretch = own.get("rope.scaling.factor") or own.get("rope.scale_linear") or 1.0
        factors = self._entries.get(_FREQUENCY_FACTORS)
        if factors and factors.size > 2**16:
            raise ModelError(f"{_FREQUENCY_FACTORS} has shape {factors.shape}; it must hold one factor a pair")
        return Rope(
            own.get("rope.dimension_count", config.head_size),
            mode="normal" if kind == "llama" else "neox",  # the converter reorders Llama's rows of Q and K
            base=own.get("rope.freq_base", 10000.0),
            freq_scale=1.0 if scaling == "none" else 1 / stretch,
            ext_factor=float(scaling == "yarn"),
            attn_factor=own.get("rope.scaling.attn_factor", 1.0),
            beta_fast=own.get("rope.scaling.yarn_beta_fast", 32.0),
            beta_slow=own.get("rope.scaling.yarn_beta_slow", 1.0),
            original_context=own.get("rope.scaling.original_context_length", config.trained_context),
            freq_factors=self.read(_FREQUENCY_FACTORS, torch.device("cpu")).dequantize().tolist() if factors else None,
        )


def _renamed(name: str) -> str:
    """`blk.0.attn_q.weight` as transformers calls it."""
    if not (found := re.fullmatch(r"(?:blk\.(\d+)\.)?(\w+)\.(weight|bias)", name)) or found[2] not in _NAMES:
        return name
    return (f"model.layers.{found[1]}." if found[1] else "") + f"{_NAMES[found[2]]}.{found[3]}"
