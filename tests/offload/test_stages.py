"""A model in stages gives the same logits and tokens: on one device twice, and on a GPU and the CPU."""

import pytest
import torch
from reference_models import MODEL_FILES, ROOT, error_in_a_batch, expected_of
from support import DEVICE

import tilewave as tw
from tilewave import checkpoints
from tilewave.cli.flags import DeviceFlags
from tilewave.layers.stages import Stage
from tilewave.loading.blueprint import Blueprint
from tilewave.loading.fitting import Fit, fit_on_several
from tilewave.loading.options import LoadOptions
from tilewave.offload import splitting
from tilewave.offload.placement import Needs, Placement
from tilewave.ops.case import nmse

CPU, GPUS, GIB = torch.device("cpu"), [torch.device("cuda", index) for index in range(3)], 2**30

on_each_first_device = pytest.mark.parametrize("first", sorted({DEVICE, CPU}, key=str), ids=str)


def in_stages(path, first, monkeypatch, **options):
    """As many layers as may leave the last device each get a stage, on `first`."""

    def fit(blueprint):
        *_, last = splitting.split(blueprint.skeleton, {GPUS[0]: 0, GPUS[1]: 1}) or [Stage(0, DEVICE)]
        stages = *(Stage(layer, first) for layer in range(last.first_layer)), Stage(last.first_layer, DEVICE)
        return Fit(Placement(), Needs(1, 0), stages=stages)

    with monkeypatch.context() as patches:
        patches.setattr(Blueprint, "fit", property(fit))
        return tw.load(path, dtype="float32", context=160, **options)


@on_each_first_device
@pytest.mark.parametrize("path", MODEL_FILES, ids=lambda path: path.parent.name)
def test_logits(path, first, monkeypatch):
    model, (tokens, want) = in_stages(path, first, monkeypatch), expected_of(path)
    assert len(model._runner.decoder.stages) > 1
    assert nmse(model.logits(tokens), want) < 1e-8
    assert error_in_a_batch(model, path, [12, 58, 23], [1, 50, 20], step_tokens=32) < 1e-8


@on_each_first_device
def test_drafts_roll_back_and_prefixes_resume_in_every_stage(first, monkeypatch):
    path, prompts = ROOT / "qwen35/model.gguf", [[1, 2, 3, 4, 5] * 9, [9, 8, 7], [1, 2, 3, 4, 5] * 7]
    want = tw.load(path, dtype="float32", context=160, draft=None).generate(prompts, max_new_tokens=12)
    model = in_stages(path, first, monkeypatch, draft=path, draft_tokens=3)
    for _ in range(2):
        assert model.generate(prompts, max_new_tokens=12) == want
    assert model.statistics.drafted_tokens > 0
    assert model.statistics.cached_tokens > 0


@on_each_first_device
def test_blocks_move_between_tiers_whole(first, monkeypatch):
    model = in_stages(ROOT / "qwen35/model.gguf", first, monkeypatch)
    model.generate([3] * 20, max_new_tokens=2)
    caches = model._runner.caches
    for pool in caches.sizes:
        rows = torch.arange(caches.block_bytes[pool] // 4, dtype=torch.int32, device=DEVICE)[None]
        caches.write(pool, [1], rows)
        assert torch.equal(caches.read(pool, [1]), rows)


def split_of(rooms, **options):
    blueprint = Blueprint.of(checkpoints.find("random:qwen3.5-27b"), LoadOptions(device="meta", dtype="float16"))
    model = blueprint.skeleton, blueprint.weight_bytes, blueprint.cache_format(), LoadOptions(**options)
    return fit_on_several(*model, {gpu: int(room * GIB) for gpu, room in zip(GPUS, rooms, strict=False)})


def test_the_split_follows_free_memory_or_the_shares():
    assert split_of([24, 24]) is None
    assert split_of([6, 6]) is None
    by_memory = split_of([8, 15])
    assert [stage.device for stage in by_memory.stages] == [GPUS[1], GPUS[0]]
    assert 44 <= by_memory.stages[1].first_layer <= 48
    assert by_memory.needs.gpu < 7 * GIB
    assert [stage.first_layer for stage in split_of([24] * 3, tensor_split=[2, 1, 1]).stages] == [0, 16, 32]
    with pytest.raises(MemoryError, match=r"cuda:1: its 4\d layers need .* change tensor_split"):
        split_of([24, 8], tensor_split=[1, 3])


@pytest.mark.parametrize("options", [{"tensor_split": "3,1"}, {"tensor_split": [0, 0]}, {"tensor_split": [1, -1]}])
def test_bad_shares(options):
    with pytest.raises(tw.TilewaveError, match="tensor_split"):
        LoadOptions(**options)


def test_the_flag():
    assert DeviceFlags(split="3/1.5").options().tensor_split == (3, 1.5)
    with pytest.raises(tw.TilewaveError, match="-ts is 'half'"):
        DeviceFlags(split="half").options()
