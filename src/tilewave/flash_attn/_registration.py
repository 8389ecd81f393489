"""Makes `import flash_attn` give tilewave's functions, to packages that import it themselves."""

import importlib.util
import sys
from collections.abc import Iterator
from importlib import metadata
from importlib.machinery import ModuleSpec
from pathlib import Path
from typing import Any

from tilewave import flash_attn as interface
from tilewave.flash_attn import _internals, _padding, _rotary

VERSION = "2.8.3"  # whose signatures these are


class _Distribution(metadata.Distribution):
    def read_text(self, filename: str) -> str | None:
        files = {"METADATA": f"Name: flash_attn\nVersion: {VERSION}\n", "top_level.txt": "flash_attn\n"}
        return files.get(filename)

    def locate_file(self, path: Any) -> Path:
        return Path(__file__).parent / path


class _Finder(metadata.DistributionFinder):
    """Packages ask `importlib.metadata` whether flash-attn is installed, and for its version."""

    def find_spec(self, *_: Any) -> None:
        return None

    def find_distributions(self, context: Any = None) -> Iterator[metadata.Distribution]:
        if (getattr(context, "name", None) or "flash_attn").lower().replace("-", "_") == "flash_attn":
            yield _Distribution()


def register_flash_attn(*, replace: bool = False) -> bool:
    """Call it before importing the packages that use flash-attn. Returns whether they will get tilewave's.

    A flash-attn that is installed stays, unless `replace` is true.
    """
    if any(isinstance(finder, _Finder) for finder in sys.meta_path):
        return True
    if not replace and ("flash_attn" in sys.modules or importlib.util.find_spec("flash_attn")):
        return False
    for name in [name for name in sys.modules if name.partition(".")[0] == "flash_attn"]:
        del sys.modules[name]
    functions = {name: getattr(interface, name) for name in interface.__all__}
    _add("flash_attn", functions | {"__version__": VERSION})
    passes = {"_wrapped_flash_attn_forward": _internals.forward, "_wrapped_flash_attn_backward": _internals.backward}
    _add("flash_attn.flash_attn_interface", functions | passes)
    _add("flash_attn.bert_padding", _public(_padding))
    _add("flash_attn.layers.rotary", _public(_rotary))
    _add("flash_attn.ops.triton.rotary", {"apply_rotary": _internals.apply_rotary})
    sys.meta_path.insert(0, _Finder())
    return True


def _public(module: Any) -> dict[str, Any]:
    return {name: value for name, value in vars(module).items() if not name.startswith("_")}


def _add(name: str, members: dict[str, Any]) -> None:
    module = sys.modules[name] = importlib.util.module_from_spec(ModuleSpec(name, None, is_package=True))
    vars(module).update(members)
    parent, _, child = name.rpartition(".")
    if parent:
        if parent not in sys.modules:
            _add(parent, {})
        setattr(sys.modules[parent], child, module)
