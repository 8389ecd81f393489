"""What is wrong, judged from the facts, each with its fix."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from tilewave import target as targets
from tilewave.tools.doctor.facts import Facts
from tilewave.tools.doctor.system import Card, gfx_name

GIB = 2**30
_SELECTOR = "https://pytorch.org/get-started/locally/"


@dataclass(frozen=True)
class Problem:
    problem: str
    fix: str


def diagnose(facts: Facts) -> list[Problem]:
    checks = (_pytorch, _unused_cards, _architectures, _override, _triton, _unified_memory, _tiles, _launches)
    return [problem for check in checks for problem in check(facts)]


def _wanted_cards(facts: Facts) -> list[Card]:
    """Not the small AMD GPU inside many desktop processors, which PyTorch is right to leave alone."""
    return [card for card in facts.cards if card.vendor == "NVIDIA" or targets.lookup(card.name)]


def _release(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)[:2]))


def _pytorch(facts: Facts) -> Iterator[Problem]:
    if error := facts.torch.get("error"):
        yield Problem(f"PyTorch cannot be imported ({error})", f"Install PyTorch again, as {_SELECTOR} says.")
    elif "version" in facts.torch and _release(facts.torch["version"]) < (2, 11):
        yield Problem(f"PyTorch {facts.torch['version']} is too old", f"Install 2.11 or later, as {_SELECTOR} says.")


def _unused_cards(facts: Facts) -> Iterator[Problem]:
    if facts.torch.get("gpus"):
        return
    build = "ROCm" if facts.torch.get("hip") else "CUDA" if facts.torch.get("cuda") else "CPU"
    hiding = [name for name in facts.environment if name.endswith(("_VISIBLE_DEVICES", "_DEVICE_ORDINAL"))]
    for card in {card.vendor: card for card in _wanted_cards(facts)}.values():
        needed = "ROCm" if card.vendor == "AMD" else "CUDA"
        if not card.usable:
            fix = "Load NVIDIA's driver, so that nvidia-smi works. In a container, pass --gpus all."
            if card.vendor == "AMD":
                fix = "Run 'sudo usermod -aG render,video $USER' and log in again. "
                fix += "In a container, pass --device /dev/kfd --device /dev/dri."
            yield Problem(f"This user cannot open {' and '.join(card.device_files)}", fix)
        if "gpus" not in facts.torch:
            continue
        if build != needed:
            yield Problem(
                f"PyTorch is a {build} build, and this machine has {card.name}",
                f"Run 'pip uninstall torch', then install its {needed} build, as {_SELECTOR} says.",
            )
        elif card.usable and hiding:
            yield Problem(f"PyTorch sees no GPU, and {hiding[0]} is set", f"Run 'unset {' '.join(hiding)}'.")
        elif card.usable:
            yield Problem(
                f"PyTorch's {build} build does not see {card.name}",
                f"Update the driver, or install a PyTorch whose {build} version suits it.",
            )


def _covers(built: str, chip: str) -> bool:
    """Whether code built for one architecture runs on a chip."""
    if chip.startswith("gfx"):
        return built.partition(":")[0] == chip or (built.endswith("-generic") and chip.startswith(built.split("-")[0]))
    kind, _, digits = built.partition("_")
    code, card = int(re.sub(r"\D", "", digits) or 0), int(chip.removeprefix("sm_"))
    return code <= card and (kind == "compute" or code // 10 == card // 10)


def _architectures(facts: Facts) -> Iterator[Problem]:
    built_for = facts.torch.get("built_for")
    for chip in dict.fromkeys(gpu["architecture"] for gpu in facts.torch.get("gpus", [])):
        if built_for and not any(_covers(built, chip) for built in built_for):
            source = "a newer ROCm build, or AMD's own wheel for this chip" if chip.startswith("gfx") else _SELECTOR
            yield Problem(
                f"This PyTorch has no code for {chip}, only for {', '.join(built_for)}",
                f"Install a PyTorch that lists {chip} in torch.cuda.get_arch_list(): {source}.",
            )


def _override(facts: Facts) -> Iterator[Problem]:
    if (value := facts.environment.get("HSA_OVERRIDE_GFX_VERSION")) is None:
        return
    parts = re.fullmatch(r"(\d{1,2})\.(\d{1,2})\.(\d{1,2})", value.strip())
    posing = gfx_name(*map(int, parts.groups())) if parts else repr(value)
    chips = list(dict.fromkeys(card.name for card in _wanted_cards(facts) if card.vendor == "AMD"))
    if chips and posing not in chips:
        yield Problem(
            f"HSA_OVERRIDE_GFX_VERSION makes {', '.join(chips)} pass for {posing}, so kernels are built for that chip",
            f"Run 'unset HSA_OVERRIDE_GFX_VERSION', and use a PyTorch that has code for {chips[0]}.",
        )


def _triton(facts: Facts) -> Iterator[Problem]:
    on_gpu, version = bool(facts.torch.get("gpus")), facts.triton.get("version")
    wanted = "==".join(facts.triton_wanted) if facts.triton_wanted else "triton>=3.6"
    fix = f"Install '{wanted}' from where PyTorch came."
    if facts.triton_packages:
        fix = f"Run 'pip uninstall {' '.join(facts.triton_packages)}'. {fix}"
    if "error" in facts.triton and (on_gpu or not facts.triton["absent"]):
        yield Problem(f"Triton cannot be imported ({facts.triton['error']})", fix)
    if not on_gpu or not version:
        return
    if len(facts.triton_packages) > 1:
        yield Problem(f"{' and '.join(facts.triton_packages)} overwrite each other's files", fix)
    elif _release(version) < (3, 6):
        yield Problem(f"Triton {version} is too old", fix)
    elif facts.triton_wanted and _release(version) != _release(facts.triton_wanted[1]):
        yield Problem(f"Triton {version} does not match this PyTorch, which was built with {wanted}", fix)
    if facts.environment.get("TRITON_INTERPRET", "").lower() in ("1", "true", "on", "yes", "y"):
        yield Problem("TRITON_INTERPRET runs every kernel slowly on the CPU", "Run 'unset TRITON_INTERPRET'.")


def _unified_memory(facts: Facts) -> Iterator[Problem]:
    if facts.torch.get("cuda") and facts.torch.get("gpus"):
        return
    for card in _wanted_cards(facts):
        # An APU allocates from the larger of the two, and not from both.
        reachable, whole = max(card.vram_bytes, card.gtt_bytes), card.vram_bytes + card.system_bytes
        if card.system_bytes and card.gtt_bytes and reachable < 0.55 * whole:  # Linux's default is half
            limit = (card.system_bytes - max(4 * GIB, card.system_bytes // 8)) // GIB
            if limit * GIB > reachable:
                yield Problem(
                    f"The GTT limit lets {card.name} use {reachable / GIB:.0f} of {whole / GIB:.0f} GiB of its memory",
                    f"Add {card.memory_module}.pages_limit={limit * GIB // 4096} ({limit} GiB) to the kernel's "
                    "command line, remove any amdgpu.gttsize, and restart.",
                )


def _tiles(facts: Facts) -> Iterator[Problem]:
    if error := facts.tiles.get("error"):
        yield Problem(f"{facts.tiles['path']} is ignored: {error}", "Run 'tilewave tune' again, or delete that file.")


def _launches(facts: Facts) -> Iterator[Problem]:
    mend = "Mend the problems above. If there are none, report this output with that of 'tilewave check'."
    if facts.crash:
        yield Problem(facts.crash, f"Install PyTorch again, as {_SELECTOR} says, and check the GPU's driver.")
    failures: dict[str, list[str]] = {}
    for op in facts.ops:
        if op["status"] != "OK":
            failures.setdefault(op["reason"], []).append(op["name"])
        for kernel in op["kernels"]:
            if kernel["registers"] != kernel["loaded_registers"]:
                counts = f"{kernel['loaded_registers']} registers, and the audit reads {kernel['registers']}"
                yield Problem(f"The driver gives {kernel['name']} {counts}", mend)
    for reason, names in failures.items():
        compiler = "Install a C compiler and Python's headers, which Triton needs for its launcher."
        yield Problem(
            f"{', '.join(names)} failed ({reason})", compiler if re.search("C compiler|gcc", reason) else mend
        )
