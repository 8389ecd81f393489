"""The spills that a project has accepted, and the verdict on its kernels."""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from tilewave.errors import InvalidValueError
from tilewave.tools import files
from tilewave.tools.audit.names import identify, without_hash
from tilewave.tools.audit.record import UNKNOWN_TARGET, Kernel

FORMAT, VERSION = "tilewave-audit-baseline", 1
MAX_CHARACTERS = 2**26

_LISTED = re.compile(r"""(?:- )?["']?([A-Za-z_$][\w$.]*)["']?,?""")


@dataclass(frozen=True)
class Entry:
    name: str
    target: str = UNKNOWN_TARGET  # which stands for any
    spills: int | None = None  # None allows any number
    scratch_bytes: int | None = None
    reason: str = ""


class Baseline:
    def __init__(self, entries: Sequence[Entry], *, is_list: bool = False) -> None:
        self.entries, self.is_list = entries, is_list
        self._by_name: dict[str, list[Entry]] = {}
        for entry in entries:
            self._by_name.setdefault(entry.name, []).append(entry)

    def entries_for(self, kernel: Kernel) -> list[Entry]:
        """Those of the kernel's target. Failing that, an entry or a kernel with no target matches any."""
        named = self._by_name.get(kernel.name, [])
        exact = [entry for entry in named if entry.target == kernel.target]
        return exact or [entry for entry in named if UNKNOWN_TARGET in (entry.target, kernel.target)]

    def unmatched(self, kernels: Sequence[Kernel], in_scope: Callable[[Entry], bool]) -> list[Entry]:
        used = {entry for kernel in kernels for entry in self.entries_for(kernel)}
        return [entry for entry in self.entries if entry not in used and in_scope(entry)]


def read(path: Path) -> Baseline:
    """A saved baseline, or a plain list of mangled names."""
    text = files.read(path, MAX_CHARACTERS)
    if not text.lstrip().startswith("{"):
        return Baseline(list(_listed(path, text)), is_list=True)
    try:
        saved = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InvalidValueError(f"the baseline {path} is damaged: {error}") from None
    if saved.get("format") != FORMAT or not isinstance(saved.get("kernels"), list):
        raise InvalidValueError(f"{path} is no baseline; --save-baseline writes one")
    if saved.get("version") != VERSION:
        raise InvalidValueError(
            f"the baseline {path} has version {saved.get('version')!r}, and this tilewave reads {VERSION}; upgrade it"
        )
    return Baseline([_entry(path, number, record) for number, record in enumerate(saved["kernels"], 1)])


def _listed(path: Path, text: str) -> Iterator[Entry]:
    for number, line in enumerate(text.split("\n"), 1):
        if not (line := line.partition("#")[0].strip()):
            continue
        if not (found := _LISTED.fullmatch(line)):
            raise InvalidValueError(
                f"line {number} of {path} is {line[:60]!r}; a baseline is a saved file, or one mangled name a line"
            )
        yield Entry(identify(found[1]))


def _entry(path: Path, number: int, record: Any) -> Entry:
    kinds = {"name": str, "target": str, "spills": int, "scratch_bytes": int, "reason": str}
    record = {"reason": ""} | record if isinstance(record, dict) else {}
    for key, kind in kinds.items():
        if type(record.get(key)) is not kind or (kind is int and record[key] < 0):
            wanted = "a count" if kind is int else "text"
            raise InvalidValueError(f"kernel {number} of the baseline {path} needs {key!r}, as {wanted}")
    name = record["name"]  # as an earlier release may have saved it
    record["name"] = identify(name) if name.startswith("__nv_static_") else without_hash(name)
    return Entry(**{key: record[key] for key in kinds})


def existing(path: Path) -> Baseline:
    """What saving to `path` would update. Any other file is refused, not overwritten."""
    try:
        old = read(path) if path.is_file() else Baseline([])
    except InvalidValueError as error:
        raise InvalidValueError(f"{error} (so --save-baseline leaves it as it is)") from None
    if old.is_list and old.entries:
        raise InvalidValueError(f"{path} is a list of names; give --save-baseline another file")
    return old


def save(path: Path, old: Baseline, kernels: Sequence[Kernel], in_scope: Callable[[Entry], bool]) -> int:
    """Record each kernel that spills or uses scratch, and return their number. Reasons and other targets stay."""
    new = []
    for kernel in kernels:
        if kernel.spills or kernel.scratch_bytes:
            reason = next((entry.reason for entry in old.entries_for(kernel)), "")
            new.append(Entry(kernel.name, kernel.target, kernel.spills, kernel.scratch_bytes or 0, reason))
    entries = sorted([*new, *(e for e in old.entries if not in_scope(e))], key=lambda e: (e.target, e.name))
    saved = {"format": FORMAT, "version": VERSION, "kernels": list(map(asdict, entries))}
    files.write(path, json.dumps(saved, indent=1) + "\n")
    return len(new)


def faults(kernel: Kernel) -> Iterator[str]:
    """What no baseline excuses."""
    if kernel.error:
        yield kernel.error
    elif kernel.needs_matrix_instruction and not kernel.matrix_instruction:
        yield "has no matrix instruction"
    if kernel.shared_limit and (kernel.shared_bytes or 0) > kernel.shared_limit:
        yield f"needs {kernel.shared_bytes} bytes of shared memory, and the chip has {kernel.shared_limit}"


def excesses(kernel: Kernel, most: int, baseline: Baseline | None) -> Iterator[str]:
    """llama.cpp's own rule, which lets a kernel spill while registers and spills stay within a limit together."""
    spilled = -(-kernel.spills // 4) if kernel.target.startswith("sm_") else kernel.spills
    if (total := (kernel.registers or 0) + spilled) > most and not (baseline and baseline.entries_for(kernel)):
        yield f"needs {total} registers with its spills, and the limit is {most}"


def regressions(kernel: Kernel, baseline: Baseline | None) -> Iterator[str]:
    """Spills beyond the baseline. Scratch counts only against a saved one: a list of names says nothing of it."""
    entries = baseline.entries_for(kernel) if baseline else []
    if any(entry.spills is None for entry in entries):
        return
    unit = "bytes" if kernel.target.startswith("sm_") else "vector registers"
    figures = {"spills": f"spills {{}} {unit}"}
    if baseline and not baseline.is_list:
        figures["scratch_bytes"] = "uses {} bytes of scratch"
    for figure, words in figures.items():
        allowed = max((getattr(entry, figure) for entry in entries), default=0)
        if (getattr(kernel, figure) or 0) > allowed:
            yield words.format(getattr(kernel, figure)) + (f" (baseline {allowed})" if baseline else "")
