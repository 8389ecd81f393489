"""Everything that the doctor finds out, as data."""

import json
import os
import re
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path
from typing import Any

from tilewave.tools.doctor import probe, rocm, system

PROBE_SECONDS = 600

_SETTINGS = re.compile(
    r"(HSA|HIP|ROCM|ROCR|ROCBLAS|HIPBLASLT|TRITON|TILEWAVE|PYTORCH|TORCH_ROCM|GGML)_.*"
    r"|CUDA_(VISIBLE_DEVICES|HOME|LAUNCH_BLOCKING)|GPU_DEVICE_ORDINAL|LD_LIBRARY_PATH|LD_PRELOAD|CC"
)
_SECRETS = re.compile("TOKEN|SECRET|PASSWORD|KEY")  # people paste this report in public
_TRITONS = ("triton", "triton-rocm", "pytorch-triton", "pytorch-triton-rocm", "triton-windows")


@dataclass
class Facts:
    environment: dict[str, str] = field(default_factory=dict)
    cards: list[system.Card] = field(default_factory=list)
    rocm: "rocm.Rocm | None" = None
    triton_packages: dict[str, str] = field(default_factory=dict)
    triton_wanted: tuple[str, str] | None = None  # the package and version that PyTorch was built with
    torch: dict[str, Any] = field(default_factory=dict)
    triton: dict[str, Any] = field(default_factory=dict)
    tiles: dict[str, Any] = field(default_factory=dict)  # the path of the tuned ones, and their count or an error
    cpu: dict[str, str] = field(default_factory=dict)  # the kernels' instruction set and cache, or why there are none
    ops: list[dict[str, Any]] = field(default_factory=list)
    timings: list[dict[str, Any]] = field(default_factory=list)
    crash: str | None = None


def gather(announce: Callable[[str], None], root: Path = Path("/"), llama_cpp: Path = Path()) -> Facts:
    names = [name for name in sorted(os.environ) if _SETTINGS.fullmatch(name) and not _SECRETS.search(name)]
    facts = Facts({name: os.environ[name] for name in names}, system.cards(root))
    facts.triton_packages = {name: found.version for name in _TRITONS for found in metadata.distributions(name=name)}
    for torch in list(metadata.distributions(name="torch"))[:1]:
        pins = (re.match(r"([\w-]*triton[\w-]*)[ (]*[=~]=\s*(\d+\.\d+[\w.+]*)", line) for line in torch.requires or [])
        facts.triton_wanted = next(((pin[1], pin[2]) for pin in pins if pin), None)
    _run_probe(facts, announce)
    chips = [card.name for card in facts.cards if card.vendor == "AMD"]
    chips = chips or [gpu["architecture"] for gpu in facts.torch.get("gpus", []) if facts.torch["hip"]]
    facts.rocm = rocm.find(root, facts.environment, sys.path, chips, llama_cpp)
    return facts


def _run_probe(facts: Facts, announce: Callable[[str], None]) -> None:
    command = [sys.executable, "-P", "-m", probe.__name__]
    step: str | None = "starting Python"
    with (
        tempfile.TemporaryFile("w+", errors="replace") as errors,
        subprocess.Popen(command, stdout=subprocess.PIPE, stderr=errors, text=True, errors="replace") as process,
    ):
        watchdog = threading.Timer(PROBE_SECONDS, process.kill)
        watchdog.daemon = True
        watchdog.start()
        for line in process.stdout or ():
            key, value = json.loads(line.removeprefix(probe.MARK)) if line.startswith(probe.MARK) else ("", None)
            if key == "step":
                if step := value:
                    announce(step)
            elif key in ("ops", "timings"):
                getattr(facts, key).append(value)
            elif key:
                setattr(facts, key, value)
        status, hung = process.wait(), watchdog.finished.is_set()
        watchdog.cancel()
        if step:
            errors.seek(0)
            last = "".join(errors.read().strip().splitlines()[-1:])[:300]
            how = f"hung, or was killed after {PROBE_SECONDS} s," if hung else f"ended with status {status}"
            facts.crash = f"Python {how} while {step}" + (f": {last}" if last else "")
