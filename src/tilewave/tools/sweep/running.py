"""Runs one job of a sweep, and describes what happened."""

import os
import platform
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import asdict
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import psutil

from tilewave import __version__
from tilewave.errors import InvalidValueError
from tilewave.tools import files
from tilewave.tools.doctor import system
from tilewave.tools.results import reading
from tilewave.tools.sweep.plan import Job, Plan
from tilewave.tools.sweep.store import FORMAT

_KEPT_OUTPUT, _KEPT_ERRORS = 2**22, 4000


def command_of(job: Job, plan: Plan) -> list[str]:
    """A bare `tilewave` is this one, even where cron's PATH lacks it."""
    program, *arguments = job.command
    if program == "tilewave" and "PATH" not in job.environment:
        return [sys.executable, "-m", "tilewave", *arguments]
    located = plan.folder / Path(program).expanduser() if os.sep in program else program
    return [shutil.which(located, path=job.environment.get("PATH")) or str(located), *arguments]


def run(job: Job, plan: Plan) -> dict[str, Any]:
    started, clock = datetime.now(UTC), time.monotonic()
    with tempfile.TemporaryDirectory() as folder:
        output, errors = Path(folder, "output"), Path(folder, "errors")
        status, reason = _execute(job, plan, output, errors)
        text = ""
        try:
            text, notes = files.read(output, _KEPT_OUTPUT), []  # type: ignore[var-annotated]
            if status == "ok" and (not reading.parse(text, "its output", notes) or notes):
                status, reason = "failed", notes[0] if notes else "it printed no result"
        except InvalidValueError as error:
            text, status, reason = "", "failed", reason or str(error).replace(str(output), "its output")
        with errors.open("rb") as file:
            file.seek(max(0, errors.stat().st_size - _KEPT_ERRORS))
            last_errors = file.read().decode(errors="replace")
    return FORMAT | asdict(job) | {
        "status": status,
        "reason": reason,
        "started": started.strftime("%Y-%m-%dT%H:%M:%S.%fZ"),
        "seconds": round(time.monotonic() - clock, 3),
        "machine": _machine(),
        "output": text,
        "errors": last_errors if status != "ok" else "",
    }  # fmt: skip


def _execute(job: Job, plan: Plan, output: Path, errors: Path) -> tuple[str, str]:
    with output.open("wb") as out, errors.open("wb") as err:
        try:
            # An interrupt can leave subprocess's timed wait holding a lock, on which its next wait hangs.
            process = psutil.Popen(
                command_of(job, plan),
                stdin=subprocess.DEVNULL,
                stdout=out,
                stderr=err,
                cwd=plan.folder,
                env=os.environ | job.environment,
                process_group=0,
                preexec_fn=_die_with_parent,
            )
        except OSError as error:
            return "failed", f"{job.command[0]} cannot be started: {error.strerror}"
    try:
        code = process.wait(plan.timeout)
    except psutil.TimeoutExpired:
        return "timed out", f"it was still running after {plan.timeout} s"
    finally:  # also on Ctrl-C: nothing may stay behind to slow the next job
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
    if not code:
        return "ok", ""
    if code < 0:
        return "failed", f"it was ended by a signal: {signal.strsignal(-code)}"
    return "failed", f"its exit status was {code}"


def _die_with_parent() -> None:
    """A sweep that is killed outright cannot clean up, so on Linux the kernel does."""
    if sys.platform == "linux":
        import ctypes

        ctypes.CDLL(None).prctl(1, signal.SIGKILL)  # PR_SET_PDEATHSIG


def _machine() -> dict[str, Any]:
    root = Path("/")
    return {
        "tilewave": __version__,
        "python": platform.python_version(),
        "system": platform.platform(),
        "cpu": system.processor(),
        "memory_bytes": psutil.virtual_memory().total,
        "gpus": [card.name for card in system.cards(root)],
        "drivers": {n: v for n in ("nvidia", "amdgpu") if (v := system.text(root / f"sys/module/{n}/version").strip())},
    }
