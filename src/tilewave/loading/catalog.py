"""The models on this machine: in Hugging Face's cache, and in a folder. Nothing here uses the network."""

import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from difflib import get_close_matches
from pathlib import Path

from tilewave import checkpoints, models
from tilewave.checkpoints import hub
from tilewave.checkpoints.checkpoint import Checkpoint
from tilewave.checkpoints.safetensors import SafetensorsCheckpoint
from tilewave.errors import ModelError

_MOST_DEPTH = 3  # of folders, as in LM Studio's publisher/model/quantization


@dataclass(frozen=True)
class LocalModel:
    name: str
    path: Path  # a folder of safetensors, or a GGUF file's first shard
    size: int  # bytes of its weights' files
    snapshot: Path | None = None  # of its repository, in Hugging Face's cache

    def open(self, mmap: bool | None) -> Checkpoint:
        repository = hub.Repository(self.name.partition(":")[0], self.snapshot) if self.snapshot else None
        return checkpoints.at(self.path, self.name, mmap, repository=repository)


def scan(folder: Path | None) -> dict[str, LocalModel]:
    """By name. One whose download has not ended is left out."""
    found = {model.name: model for model in _in_hub_cache()} | (in_folder(folder) if folder else {})
    return {name: found[name] for name in sorted(found, key=str.lower)}


def in_folder(folder: Path) -> dict[str, LocalModel]:
    return {model.name: model for model in _under(folder, folder)}


def nearest(name: str, names: list[str]) -> str | None:
    """What a wrong name may have meant."""
    wanted = name[:200].lower()
    by_lower = {other.lower(): other for other in names}
    containing = sorted((other for other in by_lower if wanted.partition(":")[0] in other), key=len)
    return next((by_lower[other] for other in get_close_matches(wanted, by_lower, 1, 0.8) + containing), None)


def _in_hub_cache() -> Iterator[LocalModel]:
    """Each file stays in the revision at which it was fetched. The main one comes last, and so wins."""
    from huggingface_hub import CacheNotFound, scan_cache_dir

    with suppress(CacheNotFound):
        for repository in (one for one in scan_cache_dir().repos if one.repo_type == "model"):
            for revision in sorted(repository.revisions, key=lambda one: ("main" in one.refs, one.last_modified)):
                name, snapshot = repository.repo_id, revision.snapshot_path
                yield from _of_safetensors(name, snapshot)
                ggufs = hub.gguf_models(file.file_path.relative_to(snapshot).as_posix() for file in revision.files)
                for model, first in ggufs.items():
                    yield from _of_gguf(f"{name}:{hub.short_name(model, list(ggufs))}", snapshot / first, snapshot)


def _under(root: Path, folder: Path) -> Iterator[LocalModel]:
    """As in llama.cpp, a folder with one model gives it its name."""
    within = folder.relative_to(root)
    try:
        entries = [path for path in folder.iterdir() if not path.name.startswith(".") and path.name.isprintable()]
    except OSError:
        return
    safetensors = list(_of_safetensors(within.as_posix() if within.parts else root.resolve().name, folder))
    ggufs = hub.gguf_models(path.name for path in entries)
    yield from safetensors
    for model, first in ggufs.items():
        is_alone = within.parts and len(ggufs) == 1 and not safetensors
        yield from _of_gguf((within if is_alone else within / model).as_posix(), folder / first)
    if len(within.parts) < _MOST_DEPTH:
        for inner in filter(os.path.isdir, entries):
            yield from _under(root, inner)


def _of_gguf(name: str, first: Path, snapshot: Path | None = None) -> Iterator[LocalModel]:
    with suppress(OSError):
        size = sum(first.with_name(shard).stat().st_size for shard in hub.all_shards(first.name))
        yield LocalModel(name, first, size, snapshot)


def _of_safetensors(name: str, folder: Path) -> Iterator[LocalModel]:
    with suppress(OSError, ModelError):
        checkpoint = SafetensorsCheckpoint(name, folder)
        classes = str(checkpoint.settings.get("architectures"))
        if "ForCausalLM" in classes or "LMHeadModel" in classes or models.architecture(checkpoint):
            yield LocalModel(name, folder, sum((folder / shard).stat().st_size for shard in checkpoint.shards))
