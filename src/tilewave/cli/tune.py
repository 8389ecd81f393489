"""`tilewave tune`."""

from functools import partial
from typing import Annotated

from typer import Option

from tilewave.cli.output import note, pattern
from tilewave.errors import InvalidValueError, UnsupportedError


def command(
    minutes: Annotated[float, Option("--minutes", min=0.1, help="About how long to search.")] = 10,
    only: Annotated[str, Option("--only", help="Take the kernels that match this regular expression.")] = "",
    device: Annotated[str | None, Option("-dev", "--device", help="Such as cuda:1.")] = None,
) -> None:
    """Time candidate tiles on this GPU, and keep those that beat the tables."""
    chosen = pattern("--only", only)
    import torch

    from tilewave.runtime import arguments, backends, tuning

    place = arguments.device(device)
    if isinstance(target := backends.kernel_target("triton", place, None, forced=False), str):
        raise UnsupportedError(f"there are no kernels to tune: {target}")
    from tilewave.tools.tune import bench, slots, tune

    if not (listed := [slot for slot in slots.slots(target) if chosen.search(slot.name)]):
        raise InvalidValueError(f"--only is {only!r}, which matches no kernel")
    note(f"Tuning {len(listed)} kernels for {target.product}, for about {minutes:g} minutes. Leave the GPU idle.")
    with torch.cuda.device(place):
        results = tune(listed, target, partial(bench.DeviceBench, target=target, device=place), 60 * minutes)
        for number, (slot, found) in enumerate(results, 1):
            if found is None:
                outcome = "not reached; give more --minutes"
            elif found.tile == slot.asked.table:
                outcome = f"{found.us:.0f} µs, and the table's tile stays"
            else:
                changes = ", ".join(f"{name} {n}" for name, n in found.tile.items() if n != slot.asked.table[name])
                outcome = f"{found.table_us:.0f} to {found.us:.0f} µs, with {changes}"
            print(f"[{number}/{len(listed)}] {slot.name}: {outcome}", flush=True)
    print(f"Saved in {tuning.path(target)}")
