"""Fetches files from Hugging Face."""

import glob
import re
from collections import defaultdict
from pathlib import Path, PurePosixPath

from tilewave.errors import ModelError

USUAL_QUANTS = ("Q4_K_M", "Q8_0")  # llama.cpp's choice where none is named

_COMPANION = re.compile("mmproj|(?:mtp|dflash|eagle3|dspark)-")  # a projector or a draft model
_GGUF = re.compile(r"(.+?)(?:-\d{5}-of-\d{5})?\.gguf")


def download(repository: str, patterns: list[str]) -> Path:
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(repository, allow_patterns=patterns))
    except Exception as error:  # the hub client raises its HTTP library's errors as well as its own
        reason = " ".join(str(error).split())[:1000] or type(error).__name__  # a gate's terms come last
        raise ModelError(f"{repository!r} is not a folder, and Hugging Face did not serve it: {reason}") from None


def file_names(repository: str) -> list[str]:
    from huggingface_hub import list_repo_files

    try:
        return list_repo_files(repository)
    except Exception:  # out of reach: the client gives what it fetched before, or the reason
        folder = download(repository, [])
        return [path.relative_to(folder).as_posix() for path in folder.rglob("*")]


def has_only_gguf(names: list[str]) -> bool:
    return {PurePosixPath(name).suffix for name in names} & {".gguf", ".safetensors"} == {".gguf"}


def gguf_file(repository: str, names: list[str], quant: str | None) -> Path:
    """Fetch the one model among `names` that ends in `quant`, in any letter case, with all its shards."""
    models: dict[str, list[str]] = defaultdict(list)
    for name in sorted(names):
        if (found := _GGUF.fullmatch(name)) and not _COMPANION.search(PurePosixPath(name).name):
            models[found[1]].append(name)
    shards = models[_chosen(repository, list(models), quant)]
    return download(repository, [glob.escape(name) for name in shards]) / shards[0]


def _chosen(repository: str, models: list[str], quant: str | None) -> str:
    if quant is not None and not re.fullmatch(r"[\w.-]+", quant):
        raise ModelError(f"{quant!r} names no quantization; give one such as {repository}:Q4_K_M")
    for wanted in USUAL_QUANTS if quant is None else [quant]:
        if fitting := [model for model in models if re.search(rf"(?i)(?:^|[-._/]){re.escape(wanted)}$", model)]:
            return min(fitting, key=lambda model: len(PurePosixPath(model).name))
    if quant is None and len(models) == 1:
        return models[0]
    known = ", ".join(dict.fromkeys(re.split(r"[-./]", model)[-1] for model in models)) or "none"
    raise ModelError(
        f"{repository} has no GGUF file whose name ends in {quant or ' or '.join(USUAL_QUANTS)}; it has {known}"
    )
