"""Imports PyTorch and Triton, and launches each op. It runs in a process of its own, since any of that may crash.

Each result is printed at once, as a marked line of JSON, so that all before a crash still gets reported.
"""

import json
import sys
from collections.abc import Iterator
from importlib import import_module
from typing import Any

MARK = "tilewave-probe "


def _imported(module: str) -> dict[str, Any]:
    try:
        return {"version": str(import_module(module).__version__)}
    except Exception as error:  # a broken install fails in many ways
        absent = isinstance(error, ModuleNotFoundError) and error.name == module
        return {"error": f"{type(error).__name__}: {' '.join(str(error).split())[:300]}", "absent": absent}


def _gpus() -> dict[str, Any]:
    import torch

    from tilewave.runtime.compat.pytorch import built_architectures
    from tilewave.target import architecture

    built_for = built_architectures() if torch.backends.cuda.is_built() else []
    cards = map(torch.cuda.get_device_properties, range(torch.cuda.device_count() if torch.cuda.is_available() else 0))
    return {
        "cuda": torch.version.cuda,
        "hip": torch.version.hip,
        "built_for": built_for,
        "gpus": [
            {"name": card.name, "architecture": architecture(index), "memory_bytes": card.total_memory}
            for index, card in enumerate(cards)
        ],
    }


def _results() -> Iterator[tuple[str, Any]]:
    yield "step", "importing PyTorch"
    yield "torch", (torch := _imported("torch"))
    if "version" in torch:
        yield "step", "looking for a GPU"
        yield "torch", torch | _gpus()
    yield "step", "importing Triton"
    yield "triton", _imported("triton")
    if "version" in torch:
        yield "step", "importing tilewave's ops"
        from tilewave.tools.doctor import trials

        yield from trials.results()
    yield "step", None


if __name__ == "__main__":
    for result in _results():
        sys.stdout.write(f"\n{MARK}{json.dumps(result)}\n")
        sys.stdout.flush()
