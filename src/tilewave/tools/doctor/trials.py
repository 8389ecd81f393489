"""The doctor's launches: each op once, checked, and attention timed against its plain form."""

from collections.abc import Iterator
from dataclasses import asdict, replace
from functools import partial
from typing import Any

import torch

from tilewave.ops.attention import plain
from tilewave.ops.attention.cases import AttentionCase
from tilewave.ops.cache.cases import WriteCase
from tilewave.ops.case import Case
from tilewave.ops.experts.cases import ExpertCase
from tilewave.ops.linear.cases import LinearCase
from tilewave.ops.merge.cases import MergeCase
from tilewave.ops.recurrent.cases import RecurrenceCase
from tilewave.ops.recurrent.problem import RULES
from tilewave.ops.rope import Rope
from tilewave.ops.rope.cases import RopeCase
from tilewave.runtime import arguments, tuning
from tilewave.runtime.backends import kernel_target
from tilewave.runtime.cpu.isa import host
from tilewave.runtime.dispatch import explain
from tilewave.tools import check
from tilewave.tools.ggml_cases import Listed
from tilewave.tools.timing import microseconds


def results() -> Iterator[tuple[str, Any]]:
    device = arguments.device(None)
    dtype, scale = (torch.float16, 4) if device.type == "cuda" else (torch.float32, 1)
    prefill = AttentionCase("dense", ((512 * scale, 512 * scale),), 8 * scale, 2 * scale, 128, dtype=dtype)
    timed = {"prefill": prefill, "decode": replace(prefill, lengths=((1, 2048 * scale),) * 4)}
    cases: dict[str, Case] = {f"attention {name}": case for name, case in timed.items()}
    cases["paged_attention"] = replace(prefill, layout="paged", lengths=((1, 900), (200, 300)))
    others: list[Case] = [RopeCase((5, 8, 64), Rope(64), dtype), WriteCase(), WriteCase(Rope(64)), MergeCase((5, 20))]
    others += [LinearCase("q4_K", 16), ExpertCase("q4_K", 16), *map(RecurrenceCase, RULES)]
    cases |= {case.op: case for case in others}
    listed = [Listed(name, case.op, case) for name, case in cases.items()]

    if isinstance(isa := host(), str):
        yield "cpu", {"declined": isa}
    else:
        from tilewave.runtime.cpu import jit

        yield "cpu", {"isa": isa.name, "cache": str(jit.cache_folder())}
    if not isinstance(target := kernel_target("triton", device, None, forced=False), str):
        try:
            yield "tiles", {"path": str(tuning.path(target)), "count": len(tuning.read(target))}
        except tuning.UNUSABLE as error:
            yield "tiles", {"path": str(tuning.path(target)), "error": str(error)}
    yield "step", "compiling the kernels"
    list(check.compile_ahead(listed, device, None)[1])
    passed = set()
    for one in listed:
        yield "step", f"launching {one.name}"
        verdict = check.judge(one, device, None)
        if verdict.status == "OK":
            passed.add(one.name)
        yield "ops", asdict(verdict) | {"kernels": _kernels(cases[one.name], device) if one.name in passed else []}
    for name, case in timed.items():
        if f"attention {name}" in passed:
            yield "step", f"timing {name}"
            trial = case.build(device)
            queries, keys = case.lengths[0]
            q, k, v = trial.args
            unfused = partial(plain.attend, q, k, v, torch.arange(keys - queries, keys, device=device))
            ours, theirs = microseconds(trial.run, device), microseconds(unfused, device)
            yield "timings", {"name": name, "case": case.name, "us": ours, "plain_us": theirs}


def _kernels(case: Case, device: torch.device) -> list[dict[str, Any]]:
    """The binaries that the case ran, with their registers as the audit reads them and as the driver does."""
    trial = case.build(torch.device("meta") if device.type == "cpu" else device)
    report = explain(trial.function, *trial.args, **trial.kwargs)
    if report.target is None:
        return []
    from tilewave.runtime.compat import compiler
    from tilewave.tools.audit.binary import figures

    if compiler.INTERPRETING:
        return []
    return [
        {"name": launch.name, **figures(binary, report.target), "loaded_registers": binary.n_regs}
        for launch, binary in zip(
            report.launches, compiler.load(report.launches, report.target, device.index), strict=True
        )
    ]
