"""`tilewave doctor`."""

import json
import platform
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

from typer import Exit, Option

from tilewave import __version__
from tilewave.cli.output import note, plain, table
from tilewave.target import lookup
from tilewave.tools.doctor.facts import Facts, gather
from tilewave.tools.doctor.problems import GIB, diagnose

FORMAT = {"format": "tilewave-doctor", "version": 1}


def command(
    llama_cpp: Annotated[
        Path, Option("--llama-cpp", exists=True, file_okay=False, help="The checkout to give a CMake command for.")
    ] = Path(),
    as_json: Annotated[bool, Option("--json")] = False,
) -> None:
    """Say what is installed, which path is live, and what to mend."""
    facts = gather(lambda step: note(f"{step[0].upper()}{step[1:]}"), llama_cpp=llama_cpp)
    problems = diagnose(facts)
    if as_json:
        versions = {"tilewave": __version__, "python": platform.python_version()}
        print(json.dumps(FORMAT | versions | asdict(facts) | {"problems": list(map(asdict, problems))}, indent=1))
    else:
        for label, value in _summary(facts):
            print(plain(f"{label:<12} {value}".replace("\n", " ")))
        if facts.ops:
            print("\n" + table(["op", "result", "back end", "matrix instruction", "registers"], map(_op, facts.ops)))
        if facts.timings:
            print("\n" + table(["attention", "µs", "plain µs", "speed"], map(_timing, facts.timings)))
        for problem in problems:
            print(plain(f"\nProblem: {problem.problem}.\nFix: {problem.fix}"))
        if not problems:
            print("\nNo problems found.")
    if problems:
        raise Exit(1)


def _summary(facts: Facts) -> Iterator[tuple[str, str]]:
    torch, gpus = facts.torch, facts.torch.get("gpus", [])
    yield "tilewave", f"{__version__} on Python {platform.python_version()}"
    for label, found in (("PyTorch", torch), ("Triton", facts.triton)):
        yield label, found.get("version") or ("not installed" if found.get("absent") else "unusable")
    if "gpus" in torch:
        yield (
            "Built for",
            f"ROCm {torch['hip']}" if torch["hip"] else f"CUDA {torch['cuda']}" if torch["cuda"] else "CPU",
        )
    for gpu in gpus:
        matrix = "" if lookup(gpu["architecture"]) else ", which has no tensor cores that the kernels can use"
        yield "GPU", f"{gpu['name']}, {gpu['memory_bytes'] / GIB:.0f} GiB, {gpu['architecture']}{matrix}"
    if not gpus:
        yield "GPU", "none in use"
    if cpu := facts.cpu:
        yield "CPU kernels", f"{cpu['isa']}, kept in {cpu['cache']}" if "isa" in cpu else f"none: {cpu['declined']}"
    if (count := facts.tiles.get("count")) is not None:
        yield (
            "Tiles",
            f"{count} tuned, in {facts.tiles['path']}" if count else "the tables'; `tilewave tune` times others",
        )
    for card in facts.cards:
        sizes = f", {card.vram_bytes / GIB:.1f} GiB VRAM, {card.gtt_bytes / GIB:.1f} GiB GTT" if card.gtt_bytes else ""
        yield "Driver sees", f"{card.name}{sizes}"
    for name, value in facts.environment.items():
        yield "Environment", f"{name}={value}"
    if facts.rocm:
        yield "ROCm", f"{facts.rocm.version or 'of unknown version'} in {facts.rocm.path}"
        yield "rocWMMA", facts.rocm.rocwmma_header or "not installed"
        yield "llama.cpp", facts.rocm.llama_cpp_build
        yield from (("", line) for line in facts.rocm.notes)


def _op(op: dict[str, Any]) -> list[str]:
    instructions = dict.fromkeys(filter(None, (kernel["matrix_instruction"] for kernel in op["kernels"])))
    registers = ", ".join(f"{kernel['name']} {kernel['loaded_registers']}" for kernel in op["kernels"])
    return [op["name"], op["status"], op["backend"] or "-", ", ".join(instructions) or "-", registers or "-"]


def _timing(timing: dict[str, Any]) -> list[str]:
    ours, plain_us = timing["us"], timing["plain_us"]
    return [timing["name"], f"{ours:.0f}", f"{plain_us:.0f}", f"{plain_us / ours:.2f}x"]
