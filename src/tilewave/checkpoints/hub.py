"""Fetches files from Hugging Face."""

import re
import threading
from collections.abc import Iterable
from concurrent.futures import Future
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath

from tilewave.errors import ModelError, NoSuchModelError

USUAL_QUANTS = ("Q4_K_M", "Q8_0")  # llama.cpp's choice where none is named
_BRIEF_SECONDS = 1.5  # to wait for the hub, if the model was fetched before
_PATIENT_SECONDS = 60

_COMPANION = re.compile("mmproj|(?:mtp|dflash|eagle3|dspark)-")  # a projector or a draft model
_DRAFT = re.compile("(?:mtp|dflash)-")
_QUANT = re.compile(r"(?i)[-.](?:UD-)?((?:[IT]?Q|B?F|MXFP|NVFP)\d\w*)(?:-\d{5}-of-\d{5})?\.gguf$")
_GGUF = re.compile(r"(.+?)(?:-\d{5}-of-\d{5})?\.gguf")


class Repository:
    """While the hub is slow or out of reach, it is the files that were fetched before, for as long as those will do."""

    def __init__(self, name: str, snapshot: Path | None = None) -> None:
        """With a `snapshot`, it is only those files, and the hub is never asked."""
        self.name = name
        self.files: list[str] = []
        self._listing: Future[list[str]] = Future() if snapshot else _begin_listing(name)
        if snapshot:
            self._listing.set_exception(OSError("some of its files have not been fetched"))
        self._cached = snapshot or _cached_snapshot(name)  # while it stands in for the hub
        self._fetched: Path | None = None  # the snapshot of the hub's latest revision
        if (cached := self._cached) is None:
            self._ask_the_hub()
        else:
            try:
                self.files, self._cached = self._listing.result(_BRIEF_SECONDS), None
            except Exception:  # the hub client raises its HTTP library's errors as well as its own
                self.files = [path.relative_to(cached).as_posix() for path in cached.rglob("*")]

    @property
    def has_only_gguf(self) -> bool:
        return {PurePosixPath(name).suffix for name in self.files} & {".gguf", ".safetensors"} == {".gguf"}

    def download(self, required: list[str], patterns: list[str]) -> Path:
        """The folder with those files, and any that match the patterns."""
        if self._cached and not set(required) <= set(self.files):
            self._ask_the_hub()
        if self._cached:
            return self._cached
        for name in self.files:
            is_wanted = name in required or any(fnmatchcase(name, pattern) for pattern in patterns)
            if is_wanted and not (self._fetched and (self._fetched / name).exists()):
                self._fetch(name)
        if self._fetched is None:
            raise ModelError(f"{self.name} has no {required[0]}; for a GGUF model, give {self.name}:Q4_K_M or the like")
        return self._fetched

    def gguf_file(self, quant: str | None) -> Path:
        """Fetch the one model whose name ends in `quant`, in any letter case, with all its shards."""
        if quant is not None and not re.fullmatch(r"[\w.-]+", quant):
            raise ModelError(f"{quant!r} names no quantization; give one such as {self.name}:Q4_K_M")
        models = gguf_models(self.files)
        if chosen := _chosen(list(models), quant):
            shards = all_shards(models[chosen])
            return self.download(shards, []) / shards[0]
        if self._cached:
            self._ask_the_hub()
            return self.gguf_file(quant)
        known = ", ".join(dict.fromkeys(re.split(r"[-./]", model)[-1] for model in models)) or "none"
        wanted = quant or " or ".join(USUAL_QUANTS)
        raise ModelError(f"{self.name} has no GGUF file whose name ends in {wanted}; it has {known}")

    def draft_file(self, model: Path) -> Path | None:
        """Fetch the draft for one of its GGUF files, if it has one."""
        if (draft := chosen_draft(self._name_of(model), self.files)) is None:
            return None
        shards = all_shards(draft)
        return self.download(shards, []) / shards[0]

    def tower_file(self, model: Path) -> Path | None:
        """Fetch the vision tower for one of its GGUF files, if it has one."""
        folders = PurePosixPath(self._name_of(model)).parents
        tower = _best_tower([name for name in self.files if PurePosixPath(name).parent in folders])
        return self.download([tower], []) / tower if tower else None

    def _name_of(self, model: Path) -> str:
        return max((name for name in self.files if model.as_posix().endswith(f"/{name}")), key=len)

    def _ask_the_hub(self) -> None:
        from huggingface_hub.errors import HFValidationError, RepositoryNotFoundError

        try:
            self.files, self._cached = self._listing.result(_PATIENT_SECONDS), None
        except Exception as error:
            silence = "" if self._listing.done() else f"it did not answer within {_PATIENT_SECONDS} seconds"
            if type(error) in (RepositoryNotFoundError, HFValidationError):
                message = f"{self.name!r:.200} is no file or folder, and no model that Hugging Face shows you"
                raise NoSuchModelError(message) from None
            raise NoSuchModelError(self._not_served(silence or error)) from None

    def _fetch(self, name: str) -> None:
        """On the caller's thread, so that Ctrl-C stops it. A file that is here already shows no progress."""
        from huggingface_hub import hf_hub_download

        try:
            snapshot = Path(hf_hub_download(self.name, name)).parents[name.count("/")]
        except Exception as error:
            raise ModelError(self._not_served(error)) from None
        if self._fetched not in (None, snapshot):
            raise ModelError(f"{self.name} changed on Hugging Face while it was being fetched; load it again")
        self._fetched = snapshot

    def _not_served(self, cause: object) -> str:
        reason = " ".join(str(cause).split())[:1000] or type(cause).__name__  # a gate's terms come last
        return f"{self.name!r} is not a folder, and Hugging Face did not serve it: {reason}"


def gguf_models(files: Iterable[str]) -> dict[str, str]:
    """A file of each model, by its name without the ending. Drafts and vision towers are none."""
    found = (_GGUF.fullmatch(name) for name in sorted(files) if not _is_companion(name))
    return {match[1]: all_shards(match[0])[0] for match in found if match}


def short_name(model: str, models: list[str]) -> str:
    """What follows the colon in its name: its quantization, or as much more as tells it from the other `models`."""
    stem = PurePosixPath(model).name
    found = _QUANT.search(f"{stem}.gguf")
    ending = stem[found.start() + 1 :] if found else stem
    return ending if _chosen(models, ending) == model else stem


def chosen_draft(model: str, files: list[str]) -> str | None:
    """In the model's folder or above, or in one called MTP. The deepest wins, and then the nearest quantization."""
    folders, quant = PurePosixPath(model).parents, _quant(model)

    def distance(name: str) -> tuple[object, ...]:
        depth, bits = len(PurePosixPath(name).parts), abs(_bits(_quant(name)) - _bits(quant))
        return "mtp-" not in PurePosixPath(name).name, -depth, _quant(name) != quant, bits, name

    paths = (PurePosixPath(name) for name in files if _GGUF.fullmatch(name))
    drafts = (
        path for path in paths if _DRAFT.search(path.name) and (path.parent in folders or path.parent.name == "MTP")
    )
    return min(map(str, drafts), key=distance, default=None)


def is_draft_of(name: str, model: str) -> bool:
    return bool(_DRAFT.search(name)) and _stem(_DRAFT.sub("", name)) == _stem(model)


def tower_beside(model: str, files: list[str]) -> str | None:
    """In a folder: one with the model's name, or one with no model's name if the folder has no other model."""
    is_alone = all(_stem(name) == _stem(model) for name in files if not _is_companion(name))
    stems = {name: re.sub(r"[-_.]?mmproj[-_.]?", "", _stem(name)) for name in files}
    own = [name for name, stem in stems.items() if stem == _stem(model)]
    return _best_tower(own) or _best_tower([name for name, stem in stems.items() if is_alone and stem in ("", "model")])


def _is_companion(name: str) -> bool:
    return bool(_COMPANION.search(PurePosixPath(name).name))


def _best_tower(files: list[str]) -> str | None:
    """The deepest, and then the one nearest to 16 bits."""
    towers = (name for name in files if "mmproj" in PurePosixPath(name).name and name.endswith(".gguf"))
    return min(towers, key=lambda name: (-name.count("/"), abs(_bits(_quant(name)) - 16), name), default=None)


def _stem(file: str) -> str:
    return _QUANT.sub("", file).removesuffix(".gguf").lower()


def _quant(name: str) -> str:
    return found[1].upper() if (found := _QUANT.search(name)) else ""


def _bits(quant: str) -> int:
    return int(found[0]) if (found := re.search(r"\d+", quant)) else 16


def _cached_snapshot(name: str) -> Path | None:
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(name, allow_patterns=[], local_files_only=True))
    except (OSError, ValueError):
        return None


def _begin_listing(name: str) -> Future[list[str]]:
    """The client has no timeout for this, and waits out a 429 or a 503. An executor's thread would hold up the exit."""
    from huggingface_hub import list_repo_files

    listing: Future[list[str]] = Future()

    def ask() -> None:
        try:
            listing.set_result(list_repo_files(name))
        except Exception as error:
            listing.set_exception(error)

    threading.Thread(target=ask, name="tilewave-hub", daemon=True).start()
    return listing


def all_shards(name: str) -> list[str]:
    if not (found := re.fullmatch(r"(.+)-\d{5}-of-(\d{5})\.gguf", name)):
        return [name]
    return [f"{found[1]}-{number:05}-of-{found[2]}.gguf" for number in range(1, max(int(found[2]), 1) + 1)]


def _chosen(models: list[str], quant: str | None) -> str | None:
    for wanted in USUAL_QUANTS if quant is None else [quant]:
        if fitting := [model for model in models if re.search(rf"(?i)(?:^|[-._/]){re.escape(wanted)}$", model)]:
            return min(fitting, key=lambda model: len(PurePosixPath(model).name))
    return models[0] if quant is None and len(models) == 1 else None
