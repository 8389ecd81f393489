"""A model in GGUF: one file or its shards."""

import mmap
import os
import re
from collections.abc import Iterable, Mapping
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from tilewave.checkpoints import pooling as poolings
from tilewave.checkpoints.checkpoint import Checkpoint, GgufRope, TensorInfo
from tilewave.checkpoints.gguf import header, keys, vocabulary
from tilewave.checkpoints.gguf.names import SAMPLING, SETTINGS, TENSORS, renamed
from tilewave.checkpoints.hub import Repository
from tilewave.checkpoints.json_files import read_preprocessing
from tilewave.checkpoints.tokenizer import Tokenizer
from tilewave.errors import ModelError
from tilewave.formats.qtensor import QTensor, Stored, over_blocks, values_of
from tilewave.ops.rope import Rope
from tilewave.ops.rope.config import yarn_fields
from tilewave.runtime import memory

_SHARD = re.compile(r"(.*)-\d{5}-of-(\d{5})\.gguf")
_STAGED_BYTES = 2**23
_SCALE = " scale"
_FREQUENCY_FACTORS = "rope_freqs.weight", "rope_factors_short.weight", "rope_factors_long.weight"
_YARN = {"beta_fast": "beta_fast", "beta_slow": "beta_slow", "truncate": "truncate", "attn_factor": "attention_factor"}


class GgufCheckpoint(Checkpoint):
    is_gguf = True

    def __init__(self, path: Path, mmap: bool, *, is_draft: bool = False, repository: Repository | None = None) -> None:
        """A draft or a vision tower may have no embeddings of its own."""
        self.path, self.repository = path, repository
        self._mmap = mmap
        self._maps: dict[Path, torch.Tensor] = {}  # for a CPU, whose weights stay in them
        self.description = self.settings_file = str(path)
        self.metadata, entries = _read_shards(path)
        self._stored = entries
        self._names: Mapping[str, str] = {}
        architecture = self.metadata.get("general.architecture")
        prefix = f"{architecture}."
        self._keys = {key.removeprefix(prefix): value for key, value in self.metadata.items() if key.startswith(prefix)}
        for alias, name in keys.ALIASES.items():
            if alias in self._keys:
                self._keys.setdefault(name, self._keys.pop(alias))
        self._read_keys: set[str] = set()
        self.has_weight_scales = any(name.endswith(".scale") for name in entries)

        settings = {theirs: self.key(ours) for ours, theirs in SETTINGS.items() if ours in self._keys}
        settings["model_type"] = architecture
        settings["tie_word_embeddings"] = "output.weight" not in entries
        if embeddings := entries.get("token_embd.weight"):
            settings["vocab_size"] = embeddings.shape[0]
        elif isinstance(architecture, str) and not is_draft:
            raise ModelError(f"{path} is no language model, or is damaged: the tensor token_embd.weight is missing")
        if any(entry.format.name == "bf16" for entry in entries.values()):
            settings["dtype"] = "bfloat16"
        self.settings = settings

    def _named(self, keys: tuple[str, ...]) -> str:
        return next((f"{key} ({setting})" for key, setting in SETTINGS.items() if setting == keys[-1]), keys[-1])

    def rename(self, names: Mapping[str, str]) -> None:
        self._names = names
        for derived in ("_entries", "tensors"):
            vars(self).pop(derived, None)

    @property
    def is_partial(self) -> bool:
        """Whether it lacks a model's first layer, as the file of a prediction block does."""
        return not any(name.startswith("blk.0.") for name in self._stored)

    def read_like(self, model: "GgufCheckpoint") -> None:
        """For a file with a further layer of that model."""
        self.assumed = model.assumed
        self.rename(model._names)

    @cached_property
    def _entries(self) -> dict[str, header.Entry]:
        """A weight's scale goes by the weight's name and `_SCALE`."""
        table, entries = {**TENSORS, **self._names}, []
        for name, entry in self._stored.items():
            module, _, ending = name.rpartition(".")
            weight, usual = self._stored.get(f"{module}.weight"), renamed(name, table)
            is_claimed = name.split(".", 2)[-1] in self._names
            if weight and not is_claimed and len(weight.shape) > 1 and entry.shape in ([1], weight.shape[:-2]):
                if ending == "input_scale":  # by which a kernel of 4 or 8 bits would round its activations
                    continue
                usual = renamed(f"{module}.weight", table) + _SCALE if ending == "scale" else usual
            entries.append((usual, entry))
        if len(dict(entries)) < len(entries):
            raise ModelError(f"{self.description} has two tensors for one weight")
        return dict(entries)

    def _setting(self, key: str) -> Any:
        return self.settings.get(key, self.key(key))

    def key(self, name: str, default: Any = None) -> Any:
        """The value of one of the architecture's own keys, such as `rope.freq_base`."""
        self._read_keys.add(name)
        return self._keys.get(name, default)

    def unused_settings(self) -> list[str]:
        foreign = keys.foreign(self.metadata, self.settings["model_type"], self._stored)
        return keys.unread(self._keys, self._read_keys) + foreign

    @cached_property
    def tensors(self) -> dict[str, TensorInfo]:
        weights = (name for name in self._entries if name not in _FREQUENCY_FACTORS and not name.endswith(_SCALE))
        entries = {name: self._entries[name] for name in weights}
        return {
            name: TensorInfo(one.shape, None if one.format is header.INTEGERS else one.format)
            for name, one in entries.items()
        }

    def scale(self, name: str) -> torch.Tensor | None:
        if name + _SCALE not in self._entries:
            return None
        return values_of(self.read(name + _SCALE, torch.device("cpu")), torch.float32)[:, None]

    def read(self, name: str, device: torch.device) -> Stored:
        entry = self._entries[name]
        raw: Any
        try:
            if entry.format is header.INTEGERS:
                raw = np.fromfile(entry.path, np.int32, entry.size // 4, offset=entry.start)
                return torch.from_numpy(raw).view(entry.shape).to(device)
            if self._mmap and device.type == "cpu":
                whole = self._maps.get(entry.path)
                if whole is None:
                    size = entry.path.stat().st_size
                    whole = self._maps[entry.path] = torch.from_file(str(entry.path), False, size, dtype=torch.uint8)
                return over_blocks(whole[entry.start : entry.start + entry.size], entry.format, entry.shape)
            if self._mmap:  # a map of this tensor alone, so that its pages are let go after it
                raw = np.memmap(entry.path, np.uint8, "c", entry.start, entry.size)
            else:
                raw = np.fromfile(entry.path, np.uint8, entry.size, offset=entry.start)
            return QTensor.from_ggml(_uploaded(raw, device), entry.format.name, entry.shape)
        except (OSError, ValueError, RuntimeError) as error:
            if memory.is_exhaustion(error):
                raise
            raise ModelError(f"{name} cannot be read from {entry.path}: {error}") from None

    def mapped(self, name: str) -> QTensor:
        entry = self._entries[name]
        with entry.path.open("rb") as file:
            pages = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
        if hasattr(mmap, "MADV_RANDOM"):  # or each row would bring dozens of pages
            pages.madvise(mmap.MADV_RANDOM)
        raw = torch.frombuffer(pages, dtype=torch.uint8, count=entry.size, offset=entry.start)
        return over_blocks(raw, entry.format, entry.shape)

    def tokenizer(self) -> Tokenizer:
        present = self.metadata.get("tokenizer.ggml.model", "none") not in ("none", "no_vocab")
        if present:
            vocabulary.check(self.metadata, self.description)
        build = partial(vocabulary.build, self.metadata) if present else None
        stored = {name: self.metadata.get(f"general.sampling.{key}") for key, name in SAMPLING.items()}
        sampling = {name: value for name, value in stored.items() if value is not None}
        ends = vocabulary.stop_tokens(self.metadata)
        suppressed = np.asarray(self.metadata.get("tokenizer.ggml.suppress_tokens", [])).tolist()
        return Tokenizer(
            self.description, build, ends, chats_need_start=True, sampling=sampling, suppressed_tokens=suppressed
        )

    def rope(self, head_size: int, length: int, gguf: GgufRope, layer_type: str | None) -> Rope:
        if layer_type == "sliding_attention":  # which is never scaled
            dims, base = self.key("rope.dimension_count_swa", head_size), self.key("rope.freq_base_swa", 10000.0)
            return Rope(dims, mode=gguf.mode, base=base)
        scaling = self.key("rope.scaling.type", "linear")
        if scaling not in ("none", "linear", "yarn"):
            raise ValueError(f"the RoPE scaling is {scaling!r:.40}; tilewave reads none, linear and yarn from GGUF")
        stretch = self.key("rope.scaling.factor") or self.key("rope.scale_linear") or 1.0
        original = self.key("rope.scaling.original_context_length") or self.size(
            "max_position_embeddings", default=2048
        )
        fields: dict[str, Any] = {"freq_scale": 1.0 if scaling == "none" else 1 / stretch, "attn_factor": 1.0}
        if scaling == "yarn":
            stored = {theirs: self.key(f"rope.scaling.yarn_{ours}") for ours, theirs in _YARN.items()}
            given = {name: value for name, value in stored.items() if value is not None}
            # The converter writes either of two settings here. `attention_factor` is the whole gain, which YaRN raises
            # above 1. `attn_factor` is 1 or less in the published models, and transformers and llama.cpp ignore it.
            if given.get("attention_factor", 2) <= 1:
                del given["attention_factor"]
            fields = yarn_fields({**gguf.yarn, **given}, original, stretch)
        fields["attn_factor"] *= self.key("rope.scaling.attn_factor", 1.0)
        dims, base = self.key("rope.dimension_count", head_size), self.key("rope.freq_base", gguf.base)
        always, short, long = _FREQUENCY_FACTORS
        name = always if always in self._entries else long if length > original else short
        if factors := self._entries.get(name):
            if factors.size > 2**16:
                raise ValueError(f"{name} has shape {factors.shape}; it must hold one factor a pair")
            fields["freq_factors"] = values_of(self.read(name, torch.device("cpu")), torch.float32).tolist()[
                : dims // 2
            ]
        if gguf.mode == "neox" and any(sections := self.get("rope.dimension_sections", "mrope_sections", default=[])):
            mode = "mrope" if self.settings["model_type"] == "qwen2vl" else "imrope"
            return Rope(dims, mode=mode, base=base, sections=sections, **fields)
        return Rope(dims, mode=gguf.mode, base=base, **fields)

    def preprocessing(self) -> Mapping[str, Any]:
        return read_preprocessing(self.path.parent)

    def pooling(self) -> poolings.Pooling | str:
        return poolings.in_gguf(self.key("pooling_type", 0), self.metadata)

    def files(self) -> Iterable[Path]:
        return {
            self.path,
            *(entry.path for entry in self._stored.values()),
            *self.path.parent.glob("*processor_config.json"),
        }


def _read_shards(path: Path) -> tuple[dict[str, Any], dict[str, header.Entry]]:
    """The first shard's metadata, and the tensors of all."""
    shard = _SHARD.fullmatch(path.name)
    count = int(shard[2]) if shard else 0
    paths = [path]
    if shard and count:
        paths = [path.with_name(f"{shard[1]}-{n:05}-of-{count:05}.gguf") for n in range(1, count + 1)]
    for shard_path in paths:
        if not os.path.isfile(shard_path):  # noqa: PTH113 (pathlib raises for a name that is too long)
            raise ModelError(f"{shard_path} is missing" + (f": the model has {count} shards" if count else ""))
    metadata, entries = header.read(paths[0])
    if (declared := str(metadata.get("split.count", 0))) not in ("0", str(len(paths))):
        raise ModelError(f"{path} is one of {declared:.9} shards; name them NAME-00001-of-0000N.gguf and so on")
    for shard_path in paths[1:]:
        more = header.read(shard_path)[1]
        if repeated := entries.keys() & more.keys():
            raise ModelError(f"the tensor {min(repeated)!r:.80} stands in {shard_path} and in another shard")
        entries |= more
    return metadata, entries


def _uploaded(raw: Any, device: torch.device) -> torch.Tensor:
    """Through small pinned buffers, which threads can fill side by side. The driver would stage one copy at a time."""
    if device.type != "cuda":
        return torch.from_numpy(raw).to(device)
    uploaded = torch.empty(len(raw), dtype=torch.uint8, device=device)
    for start in range(0, len(raw), _STAGED_BYTES):
        part = raw[start : start + _STAGED_BYTES]
        staged = torch.empty(len(part), dtype=torch.uint8, device="cpu", pin_memory=True)
        np.copyto(staged.numpy(), part)
        uploaded[start : start + len(part)].copy_(staged, non_blocking=True)
    torch.cuda.current_stream(device).record_event().synchronize()  # so that buffers do not pile up behind a slow bus
    return uploaded
