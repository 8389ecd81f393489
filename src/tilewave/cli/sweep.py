"""`tilewave sweep`."""

import shlex
import signal
import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from tilewave.cli.output import note, plain


def command(
    plan_file: Annotated[Path, Argument(metavar="PLAN.toml")],
    results: Annotated[Path, Option("--results", help="The folder for results. Running again resumes it.")],
    retry: Annotated[bool, Option("--retry", help="Also run again what crashed or timed out.")] = False,
    dry_run: Annotated[bool, Option("--dry-run", help="Print the commands, and run none.")] = False,
) -> None:
    """Run benchmarks over variants, models and depths."""
    from tilewave.tools.sweep import plan as plans
    from tilewave.tools.sweep import running, store

    plan = plans.read(plan_file)
    if dry_run:
        for job in plan.jobs:
            print(plain(shlex.join([*(f"{key}={value}" for key, value in job.environment.items()), *job.command])))
        return
    for ending in (signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT):  # so that the running job is stopped too
        if signal.getsignal(ending) != signal.SIG_IGN:  # as under nohup
            signal.signal(ending, lambda number, _: sys.exit(128 + number))
    ran = failed = 0
    with store.locked(results):
        for number, job in enumerate(plan.jobs, 1):
            path, name = results / job.file_name, f"{job.variant} on {job.model} at depth {job.depth}"
            result = store.load(path) if path.exists() else None
            if result is None or (retry and result["status"] != "ok"):
                note(f"{number}/{len(plan.jobs)} {name}")
                store.save(path, result := running.run(job, plan))
                ran += 1
            if result["status"] != "ok":
                print(plain(f"{name} {result['status']}: {result['reason']} ({path})"), flush=True)
                failed += 1
    print(f"{len(plan.jobs)} jobs: {ran} run now, {len(plan.jobs) - ran} from before, {failed} failed")
    if failed:
        raise Exit(1)
