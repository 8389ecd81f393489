"""A model's files: their settings, tensors and tokenizer. Nothing here knows an architecture."""

import os
import shlex
from pathlib import Path

import torch

from tilewave.checkpoints import hub
from tilewave.checkpoints.checkpoint import Checkpoint
from tilewave.checkpoints.gguf import GgufCheckpoint
from tilewave.checkpoints.random import RandomCheckpoint
from tilewave.checkpoints.safetensors import SafetensorsCheckpoint
from tilewave.errors import InvalidTypeError, ModelError


def find(source: object, mmap: bool | None = None, *, is_draft: bool = False) -> Checkpoint:
    """Open a GGUF file, a folder, a Hugging Face id or `random:MODEL`. No weight is read yet."""
    if not isinstance(source, str | os.PathLike):
        raise InvalidTypeError(f"source is {type(source).__name__}; it must be a path or a Hugging Face id")
    name = os.fsdecode(source)
    # pathlib would raise for a name that is too long, and for the home of no user.
    path = os.path.expanduser(name)  # noqa: PTH111
    if os.path.exists(path) or name.lower().endswith(".gguf"):  # noqa: PTH110
        return at(Path(path), name, mmap, is_draft=is_draft)
    if name.startswith("random:"):
        return RandomCheckpoint(name)
    identifier, colon, quant = name.partition(":")
    repository = hub.Repository(identifier)
    if colon or repository.has_only_gguf:
        return at(repository.gguf_file(quant if colon else None), name, mmap, is_draft=is_draft, repository=repository)
    return SafetensorsCheckpoint(name, repository, _maps(mmap))


def at(
    path: Path, name: str, mmap: bool | None, *, is_draft: bool = False, repository: hub.Repository | None = None
) -> Checkpoint:
    """A GGUF file, a folder of safetensors, or a folder with one model in GGUF."""
    if os.path.isdir(path):  # noqa: PTH112
        ggufs = list(hub.gguf_models(file.name for file in path.glob("*.gguf")).values())
        if not ggufs or ((path / "config.json").exists() and any(path.glob("*.safetensors"))):
            return SafetensorsCheckpoint(name, path, _maps(mmap))
        if len(ggufs) > 1:
            example = shlex.quote(str(path / ggufs[0]))
            raise ModelError(f"{name} has {len(ggufs)} models in GGUF; name one of the files, such as {example}")
        path /= ggufs[0]
    return GgufCheckpoint(path, _maps(mmap), is_draft=is_draft, repository=repository)


def _maps(mmap: bool | None) -> bool:
    return not torch.version.hip if mmap is None else mmap  # on ROCm, copying from mapped pages is reported to crawl


def draft_beside(model: Checkpoint, mmap: bool | None) -> Checkpoint | None:
    """The draft in a GGUF file's repository, or the one of its name in its folder."""
    if not isinstance(model, GgufCheckpoint):
        return None
    if model.repository:
        path = model.repository.draft_file(model.path)
    else:
        names = (path.name for path in model.path.parent.glob("*.gguf"))
        name = hub.chosen_draft(model.path.name, [name for name in names if hub.is_draft_of(name, model.path.name)])
        path = model.path.with_name(name) if name else None
    return find(path, mmap, is_draft=True) if path else None


def vision_part(model: Checkpoint, named: str | os.PathLike[str] | None, mmap: bool | None) -> Checkpoint | None:
    """The file that is `named`, or the tower in a model's own files, in its repository, or beside it."""
    if isinstance(model, SafetensorsCheckpoint) and named is None:
        return model.vision_part()
    path = named
    if isinstance(model, GgufCheckpoint) and named is None:
        if model.repository:
            path = model.repository.tower_file(model.path)
        elif name := hub.tower_beside(model.path.name, [path.name for path in model.path.parent.glob("*.gguf")]):
            path = model.path.with_name(name)
    return None if path is None else GgufCheckpoint(Path(os.path.expanduser(path)), bool(mmap), is_draft=True)  # noqa: PTH111
