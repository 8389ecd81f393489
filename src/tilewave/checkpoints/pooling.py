"""How a model says that its hidden states become one embedding."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, NamedTuple

from tilewave.checkpoints.json_files import read_json, read_object
from tilewave.errors import ModelError

FILES = ["modules.json", "config_sentence_transformers.json", "*Pooling/config.json"]  # sentence-transformers'
UNDECLARED = "its files declare no pooling"

Mode = Literal["mean", "last"]

_IN_GGUF: dict[object, Mode] = {1: "mean", 3: "last"}
_IN_FOLDERS: dict[object, Mode] = {"mean": "mean", "mean_tokens": "mean", "lasttoken": "last"}


class Pooling(NamedTuple):
    mode: Mode
    prefix: str = ""  # of every text
    ending: tuple[int, ...] = ()  # tokens after every text, that the tokenizer does not add


def in_gguf(kind: Any, metadata: Mapping[str, Any]) -> Pooling | str:
    """Or the reason why there is none."""
    if type(kind) is not int or kind not in _IN_GGUF:
        return (
            UNDECLARED if str(kind) == "0" else f"its pooling_type is {kind!r:.20}; tilewave has 1 (mean) and 3 (last)"
        )
    end = metadata.get("tokenizer.ggml.eos_token_id", 2)
    return Pooling(_IN_GGUF[kind], ending=(end,) if metadata.get("tokenizer.ggml.add_eos_token") else ())


def in_folder(folder: Path, settings: Mapping[str, Any]) -> Pooling | str:
    if not (folder / "modules.json").exists():
        return UNDECLARED
    if "AutoModel" in str(settings.get("auto_map")):
        return "they come from code of its own, which tilewave does not run"
    try:
        return _of_modules(folder)
    except ModelError as error:
        return str(error)
    except (TypeError, LookupError, AttributeError):
        return f"{folder} has a modules.json or a prompt that is not in sentence-transformers' form"


def _of_modules(folder: Path) -> Pooling:
    modules = read_json(folder / "modules.json")
    kinds = [module["type"].rpartition(".")[2] for module in modules]
    if kinds not in (["Transformer", "Pooling"], ["Transformer", "Pooling", "Normalize"]):
        raise ModelError(f"its modules are {', '.join(kinds):.200}; tilewave runs Transformer, Pooling and Normalize")
    config = read_object(folder / Path(modules[1]["path"]).name / "config.json")
    flagged = [key.removeprefix("pooling_mode_") for key in config if key.startswith("pooling_mode_") and config[key]]
    named = config.get("pooling_mode") or flagged or "mean"
    mode, *others = [named] if isinstance(named, str) else named
    if others or mode not in _IN_FOLDERS:
        raise ModelError(f"its pooling is {named!r:.80}; tilewave has mean and lasttoken")
    usage = read_object(folder / "config_sentence_transformers.json", required=False)
    prefix = "" + usage["prompts"][usage["default_prompt_name"]] if usage.get("default_prompt_name") else ""
    if prefix and _IN_FOLDERS[mode] == "mean" and not config.get("include_prompt", True):
        raise ModelError("its mean leaves out its prompt, which tilewave cannot do")
    return Pooling(_IN_FOLDERS[mode], prefix)
