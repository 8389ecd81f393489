"""`tilewave check`."""

import json
import os
from collections import Counter
from contextlib import nullcontext
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Exit, Option

from tilewave.cli.output import note, pattern, plain, tracked
from tilewave.errors import InvalidValueError

FORMAT = {"format": "tilewave-check", "version": 1}


def command(
    ops: Annotated[str | None, Option("-o", "--op", help="Ops, with commas: attention, rope, ... or ggml's.")] = None,
    backend: Annotated[str | None, Option("-b", "--backend", help="Force hopper, triton, cpu or torch.")] = None,
    params: Annotated[str, Option("-p", "--params", help="Take the cases that match this regular expression.")] = "",
    cases: Annotated[Path | None, Option("--cases", help="What test-backend-ops printed; - is standard input.")] = None,
    device: Annotated[str | None, Option("-dev", "--device", help="Such as cpu or cuda:1.")] = None,
    target: Annotated[str | None, Option("--target", help="Emulate an AMD chip's code, such as gfx1151's.")] = None,
    as_json: Annotated[bool, Option("--json")] = False,
) -> None:
    """Check every op on this machine's device, or on an emulated one, against float64."""
    chosen = pattern("--params", params)
    from tilewave.runtime import arguments, backends
    from tilewave.tools import check, ggml_cases, ggml_ops, machine

    chip = None
    if target is not None:
        from tilewave.tools import emulator

        if device not in (None, "cpu") or backend not in (None, "triton"):
            raise InvalidValueError(
                "--target emulates the triton back end on the CPU; leave out --device and --backend"
            )
        chip, device, backend = emulator.emulated(target), "cpu", "triton"
    place = arguments.device(device or ("cpu" if backend == "cpu" else None))
    listed = ggml_cases.read(cases) if cases else check.built_in(place, backend)
    backends.check_backend(backend)
    if ops is not None:
        known = list(dict.fromkeys(case.op for case in check.built_in()))
        ours = {name: op.name for name, op in ggml_ops.OPS.items()}
        wanted = [ours.get(op.strip().upper(), op.strip().lower()) for op in ops.split(",")]
        wanted = ["attention" if op in ("paged_attention", "varlen_attention") else op for op in wanted]
        if not set(wanted) <= set(known):
            raise InvalidValueError(f"--op is {ops!r}; choose from {', '.join(known)}")
        listed = [case for case in listed if case.op in wanted]
    listed = [case for case in listed if chosen.search(case.name)]
    if backend == "triton" and place.type == "cpu" and not chip:
        os.environ["TRITON_INTERPRET"] = "1"
        note("On a CPU the triton back end runs in Triton's interpreter.")

    total, compiling = check.compile_ahead(listed, place, backend, chip)
    for _ in tracked(compiling, "Compiled", total):
        pass
    verdicts = []
    for case in tracked(listed, "Checked", len(listed)) if as_json else listed:
        with emulator.emulating(chip) if chip else nullcontext():
            verdicts.append(verdict := check.judge(case, place, backend))
        if not as_json:
            details = "".join(f" [{detail}]" for detail in (verdict.backend, verdict.reason) if detail)
            print(plain(f"{verdict.name}: {verdict.status}{details}"), flush=True)

    counts, host = Counter(verdict.status for verdict in verdicts), machine.describe(place)
    if chip:
        host |= {"device": f"{chip.name} (emulated)", "emulated": chip.name}
    totals = {"ok": counts["OK"], "failed": counts["FAIL"], "not_supported": counts["not supported"]}
    if as_json:
        print(json.dumps(FORMAT | host | {"cases": list(map(asdict, verdicts)), "totals": totals}, indent=1))
    else:
        print("{ok} passed, {failed} failed, {not_supported} unsupported".format(**totals), f"on {host['device']}")
    if not totals["ok"] + totals["failed"]:
        note("No case ran, which is a failure.")
    if totals["failed"] or not totals["ok"]:
        raise Exit(1)
