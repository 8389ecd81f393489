"""Times tiles of the portable kernels on this GPU, and saves those that beat the tables."""

import json
import shutil
import time
from collections.abc import Callable, Iterator, Sequence

from tilewave.errors import InvalidValueError, NumericalError
from tilewave.runtime import tuning
from tilewave.target import Target
from tilewave.tools import files
from tilewave.tools.tune import search
from tilewave.tools.tune.search import Bench, Found
from tilewave.tools.tune.slots import Slot


def tune(
    slots: Sequence[Slot], target: Target, bench_of: Callable[[Slot], Bench], seconds: float
) -> Iterator[tuple[Slot, Found | None]]:
    """A slot that there was no time for gives None. The file is saved after each of the others."""
    tiles, end = _earlier_tiles(target), time.monotonic() + seconds
    for index, slot in enumerate(slots):
        if (left := end - time.monotonic()) <= 0:
            yield slot, None
            continue
        bench, own_end = bench_of(slot), time.monotonic() + left * min(2 / (len(slots) - index), 1)
        if not bench.is_right(slot.asked.table):
            raise NumericalError(f"{slot.name} is wrong with the table's own tile; run `tilewave check`")
        fixed = ("values",) if slot.kind == "prefill" else ("values", "rows")
        found = search.climb(bench, *slot.asked, fixed, lambda own_end=own_end: time.monotonic() < own_end)  # type: ignore[misc]
        tiles.pop(slot.name, None)
        if found.tile != slot.asked.table:
            tiles[slot.name] = found.tile
        contents = tuning.header(target) | {"device": target.product, "tiles": tiles}
        files.write(tuning.path(target), json.dumps(contents, indent=1) + "\n")
        yield slot, found


def _earlier_tiles(target: Target) -> dict[str, tuning.Fields]:
    """A file that cannot be used is kept beside the new one."""
    path = tuning.path(target)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            return tuning.read(target)
        except tuning.UNUSABLE:
            shutil.copyfile(path, path.with_suffix(".old"))
            return {}
    except OSError as error:
        raise InvalidValueError(f"{path} cannot be written: {error.strerror}") from None
