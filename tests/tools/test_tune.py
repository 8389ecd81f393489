import json
import math
import random

import pytest
import torch
from support import python, tilewave

pytest.importorskip("triton")

import tilewave as tw
from tilewave.errors import IgnoredWarning, NumericalError
from tilewave.runtime import tuning
from tilewave.target import TARGETS
from tilewave.tools.tune import search, slots, tune

STRIX = TARGETS["gfx1151"]
SLOT = "decode d128/128 float16 float16 float16"


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("TILEWAVE_TILES", str(tmp_path / "new"))
    tuning.saved.cache_clear()
    yield
    tuning.saved.cache_clear()


class Landscape:
    """A tile is slower by `slope` for each doubling that lies between it and the best."""

    def __init__(self, best, slope=0.2, noise=0.0, wrong=lambda tile: False, spills=lambda tile: False):
        self.best, self.slope, self.noise, self.wrong, self.spills = best, slope, noise, wrong, spills
        self.source = random.Random(0)

    def usable(self, tiles):
        return [tile for tile in tiles if not self.spills(tile)]

    def microseconds(self, tile):
        distance = sum(abs(math.log2(tile[name] / best)) for name, best in self.best.items())
        return 100 * (1 + self.slope * distance + self.source.uniform(0, self.noise))

    def is_right(self, tile):
        return not self.wrong(tile)


TABLE = {"keys": 16, "warps": 16, "stages": 1}
BEST = {"keys": 128, "warps": 4, "stages": 3}


@pytest.mark.parametrize(
    ("bench", "want"),
    [
        (Landscape(BEST), BEST),
        (Landscape(BEST, wrong=lambda tile: tile["keys"] > 32), BEST | {"keys": 32}),
        (Landscape(BEST, spills=lambda tile: tile["warps"] < 8), BEST | {"warps": 8}),
        (Landscape(BEST, slope=0.002, noise=0.1), TABLE),
    ],
)
def test_the_search(bench, want):
    assert search.climb(bench, TABLE, TABLE, (), lambda: True).tile == want


def tuned(bench, seconds=60):
    listed = [slot for slot in slots.slots(STRIX) if slot.name == SLOT]
    ((_, found),) = tune(listed, STRIX, lambda _: bench, seconds)
    tuning.saved.cache_clear()
    return found


def explained(target="gfx1151"):
    q, cache = (torch.empty(*shape, 128, dtype=torch.float16, device="meta") for shape in ((1, 32), (9, 16, 8)))
    table = torch.empty(1, 9, dtype=torch.int32, device="meta")
    return str(tw.explain(tw.paged_attention, q, cache, cache, table, table[:, 0], target=target))


def test_a_result_is_used_on_its_chip_and_explained():
    assert "tuned" not in explained()
    assert tuned(Landscape({"keys": 32, "warps": 2})).tile["keys"] == 32
    assert "32 keys, 2 warps" in explained()
    assert f"tuned: {SLOT}, from {tuning.path(STRIX)}" in explained()
    assert "tuned" not in explained("gfx1100")
    assert tuned(Landscape({}), seconds=0) is None
    assert "tuned" in explained()
    tuned(Landscape({}))
    assert "tuned" not in explained()


def test_a_wrong_table_stops_it():
    with pytest.raises(NumericalError, match="tilewave check"):
        tuned(Landscape({}, wrong=lambda _: True))


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda text: text[:-9], "line"),
        (lambda text: "[]", "no tiles"),
        (lambda text: "[" * 10**5, "recursion"),
        (lambda text: text + " " * 2**20, "larger"),
        (lambda text: json.dumps(json.loads(text) | {"triton": "3.1"}), "its triton is '3.1'"),
        (lambda text: json.dumps(json.loads(text) | {"version": 2}), "its version is 2"),
        (lambda text: text.replace('"keys": 32', '"keys": 33'), "no valid tile"),
    ],
)
def test_a_stale_or_damaged_file_is_ignored_and_kept(spoil, words):
    plain, path = explained(), tuning.path(STRIX)
    tuned(Landscape({"keys": 32}))
    path.write_text(spoiled := spoil(path.read_text()))
    with pytest.warns(IgnoredWarning, match=words):
        assert explained() == plain
    tuned(Landscape({"keys": 32}))
    assert (path.with_suffix(".old").read_text(), "tuned" in explained()) == (spoiled, True)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_that_an_editor_saved(encoding):
    tuned(Landscape({"keys": 32}))
    tuning.path(STRIX).write_text(tuning.path(STRIX).read_text(), encoding, newline="\r\n")
    assert "tuned" in explained()


@pytest.mark.parametrize("target", TARGETS)
def test_every_tile_of_the_tables_can_be_a_start(target):
    listed = slots.slots(TARGETS[target])
    assert {slot.kind for slot in listed} == set(slots.KERNELS)
    assert all(len(list(search.neighbours(slot.asked.table, ()))) > 8 for slot in listed)


@pytest.mark.skipif(torch.cuda.is_available(), reason="it would tune")
def test_candidates_that_spill_or_do_not_fit_are_dropped():
    script = """
import torch
from tilewave.target import TARGETS
from tilewave.tools.tune import bench, slots
target = TARGETS["sm_86"]
slot = next(slot for slot in slots.slots(target) if slot.kind == "decode")
table = slot.asked.table
tiles = [table, table | {"keys": 32}, table | {"resident": 8, "warps": 4}, table | {"stages": 5}]
print([tiles.index(tile) for tile in bench.DeviceBench(slot, target, torch.device("meta")).usable(tiles)])
"""
    assert python("-c", script).stdout == "[0, 1]\n"


def test_without_a_gpu():
    result = tilewave("tune", CUDA_VISIBLE_DEVICES="")
    assert (result.returncode, "no kernels to tune" in result.stderr) == (2, True)


@pytest.mark.gpu
def test_on_the_gpu():
    result = tilewave("tune", "--only", SLOT, "--minutes", "0.1")
    assert (result.returncode, f"[1/1] {SLOT}" in result.stdout, "Saved in" in result.stdout) == (0, True, True)
