"""The tiny models that see, against transformers' pixels, embeddings and logits. They lie beside TILEWAVE_MODELS."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers
from PIL import Image, ImageOps
from reference_models import ROOT
from support import DEVICE
from tiny import alone, engine_of, greedy, random_model

import tilewave as tw
from tilewave.checkpoints.hub import tower_beside
from tilewave.engine.core import Engine
from tilewave.engine.request import Request
from tilewave.errors import InvalidValueError, ModelError, OutOfMemoryError, UnsupportedError
from tilewave.ops.case import nmse
from tilewave.vision.prompts import offsets
from tilewave.vision.tower import in_squares

MODELS = ROOT.with_name("models-2")
NAMES = ["qwen35", "qwen3vl", "gemma4", "gemma3"]
FILES = ["", "model.gguf"]

pytestmark = pytest.mark.skipif(not MODELS.is_dir(), reason="needs models-2 beside TILEWAVE_MODELS")


def loaded(name, file="", **options):
    folder = MODELS / f"image-{name}"
    model = tw.load(folder / file, **{"dtype": "float32", "context": 512} | options)
    return model, np.load(folder / "expected.npz"), Image.open(folder / "image.png")


def prompt_of(model, tokens, *images):
    return model._requester.with_images(list(map(int, tokens)), images)


def error_of(logits, expected):
    return nmse(logits[-len(expected["logits"]) :], torch.from_numpy(expected["logits"]))


@pytest.mark.parametrize("file", FILES)
@pytest.mark.parametrize("name", NAMES)
def test_each_stage(name, file, backend):
    if backend == "triton" and DEVICE.type == "cpu" and (file or name == "qwen3vl"):
        pytest.skip("the interpreter is slow")
    model, expected, image = loaded(name, file, backend=backend)
    assert error_of(model.logits(expected["tokens"], images=[image]), expected) < 1e-8

    encoder = model._requester.encoder
    planes = [expected["image_embeddings"], *expected.get("deepstack_embeddings", ())]
    assert nmse(encoder.picture(image).embeddings(0), torch.from_numpy(np.stack(planes))) < 1e-8

    tower, want = encoder._loaded, torch.from_numpy(expected["pixel_values"])
    pixels = torch.from_numpy(np.array(tower.tiles(image)[0].image)).to(DEVICE)
    patches = getattr(tower, "_encoder", tower)._patches.values(pixels)
    if name == "gemma3":
        got = patches.transpose(1, 2).reshape(pixels.shape).permute(2, 0, 1)[None]
    elif name == "gemma4":
        got = patches.flatten(2).flatten(0, 1) / 2 + 0.5
        want = want[0, expected["image_position_ids"][0, :, 0] >= 0]
    else:
        got = in_squares(patches, 2).flatten(0, 1).permute(0, 3, 1, 2)[:, :, None].expand(-1, -1, 2, -1, -1).flatten(1)
        places = np.arange(len(expected["tokens"]))
        spans = prompt_of(model, expected["tokens"], image).spans
        assert (places + offsets(spans, places) == expected["positions"]).all()
    assert nmse(got, want) < 1e-12


@pytest.mark.gpu
@pytest.mark.parametrize(("dtype", "limit"), [("float16", 1e-3), ("bfloat16", 2e-2)])
@pytest.mark.parametrize("name", NAMES)
def test_in_16_bits(name, dtype, limit):
    for file in FILES:
        model, expected, image = loaded(name, file, dtype=dtype, step_tokens=96)
        assert error_of(model.logits(expected["tokens"], images=[image]), expected) < limit
    prompt = prompt_of(model, expected["tokens"], image)
    reply = list(map(int, model.generate(prompt, max_new_tokens=24).split()))  # which replays CUDA graphs
    logits = model.logits(prompt + reply)[len(prompt) - 1 : -1]
    assert (logits.amax(1) - logits[range(len(reply)), reply]).max() < 0.2 * logits.std()


@pytest.mark.parametrize("name", NAMES)
def test_chunks_of_images_share_padded_steps_with_text(name):
    model, expected, image = loaded(name)
    tokens = prompt_of(model, expected["tokens"], image)
    engine = engine_of(model, step_tokens={"gemma4": 62, "gemma3": 18}.get(name, 16), pads=True)
    requests = [Request(list(tokens), keep_logits=True, spans=tokens.spans) for _ in range(2)]
    logits = {request: [] for request in requests}
    for request in (greedy([5, 6, 7], 30), *requests):
        engine.add(request)
    while engine.busy:
        for event in engine.step():
            assert not event.error
            logits.get(event.request, []).append(event.logits)
    assert max(error_of(torch.cat(parts), expected) for parts in logits.values()) < 1e-8


@pytest.mark.parametrize("name", NAMES)
def test_replies_follow_the_logits_with_drafts_and_the_prefix_cache(name, monkeypatch):
    model, expected, image = loaded(name, draft=MODELS / f"image-{name}", draft_tokens=3)
    encoder, encoded = model._requester.encoder, []
    monkeypatch.setattr(encoder, "encode", lambda pixels, real=encoder.encode: encoded.append(1) or real(pixels))

    def assert_right(prompt):
        reply = list(map(int, model.generate(prompt, max_new_tokens=12).split()))
        assert (
            reply[:-1]
            == model.logits(prompt + reply)[len(prompt) - 1 : len(prompt) + len(reply) - 2].argmax(1).tolist()
        )
        return model.statistics

    first, other = (prompt_of(model, expected["tokens"], one) for one in (image, ImageOps.mirror(image)))
    assert assert_right(first).drafted_tokens > 0
    assert assert_right(other).cached_tokens <= first.spans[0].start
    assert assert_right(first + other).cached_tokens > first.spans[0].end
    assert_right(prompt_of(model, expected["tokens"][: first.spans[0].end + 1], image))
    assert len(encoded) == 2


@pytest.mark.skipif(not hasattr(transformers, "Qwen4ExpForCausalLM"), reason="needs a newer transformers")
def test_flash_nexts_indexer_turns_a_block_as_its_first_token(tmp_path):
    source, (_, expected, image) = MODELS / "image-qwen35", loaded("qwen35")
    settings, text = (json.loads((folder / "config.json").read_text()) for folder in (source, MODELS / "qwen4exp"))
    marks = {name: value for name, value in settings.items() if name.endswith("token_id")}
    vision = {name: value for name, value in settings["vision_config"].items() if name != "model_type"}
    text |= {"dtype": "float32", "indexer_n_heads": 16}  # so that no two blocks tie at 0
    config = transformers.AutoConfig.for_model(
        "qwen4_exp", text_config=text, vision_config=vision | {"out_hidden_size": 32}, **marks
    )
    theirs = random_model(tmp_path, config, transformers.AutoModelForImageTextToText)
    shutil.copyfile(source / "preprocessor_config.json", tmp_path / "preprocessor_config.json")
    inputs = {name: torch.from_numpy(expected[name]) for name in ("pixel_values", "image_grid_thw")}
    tokens = torch.from_numpy(expected["tokens"])[None].long()
    want = theirs(tokens, mm_token_type_ids=(tokens == 63).long(), **inputs).logits[0]
    for step_tokens in (7, 128):
        model = tw.load(tmp_path, dtype="float32", step_tokens=step_tokens, context=128)
        assert nmse(model.logits(tokens[0], images=[image]), want) < 1e-8


def test_the_tower_takes_its_memory_from_the_budget_when_the_first_image_comes():
    model, expected, image = loaded("qwen35")
    runner, encoder, prompt = model._runner, model._requester.encoder, prompt_of(model, expected["tokens"], image)
    model.generate([5, 6], max_new_tokens=3)
    assert encoder._loaded is None

    def outcome(spare):
        runner.budget = replace(budget, total=runner.caches.bytes_for(budget.least) + spare)
        engine, request = Engine(runner), greedy(prompt, 3, spans=prompt.spans)
        engine.add(request)
        errors = [event.error for event in engine.step() if event.error]
        if not errors:
            alone(engine, greedy([5], 9))
            assert runner.caches.nbytes + encoder.device_bytes <= runner.budget.total
        assert alone(engine, greedy([5, 6], 3)).generated == 3
        return errors[0] if errors else request.generated

    budget = runner.budget
    refusal = outcome(encoder.device_bytes - 1)
    assert (type(refusal), "the vision tower needs" in str(refusal)) == (OutOfMemoryError, True)
    assert encoder._loaded is None
    assert outcome(encoder.device_bytes + 2**17) == 3


def test_mistakes_are_named():
    model, expected, image = loaded("gemma3")
    with pytest.raises(
        InvalidValueError, match=r"need runs of \[16, 16\] placeholder tokens, and token_ids has \[16\]"
    ):
        model.logits(expected["tokens"], images=[image, image])
    with pytest.raises(InvalidValueError, match="comes from another model"):
        loaded("gemma3")[0].generate(prompt_of(model, expected["tokens"], image))
    with pytest.raises(UnsupportedError, match="must run in one step"):
        loaded("gemma3", step_tokens=8)[0].logits(expected["tokens"], images=[image])
    with pytest.raises(UnsupportedError, match="cannot see images: it was loaded without"):
        loaded("gemma3", "model.gguf", mmproj=False)[0].logits(expected["tokens"], images=[image])
    with pytest.raises(ModelError, match="a model of width 64"):
        loaded("gemma3", "model.gguf", mmproj=MODELS / "image-qwen35/mmproj.gguf")
    with pytest.raises(ModelError, match="another kind of model"):
        loaded("gemma3", "model.gguf", mmproj=MODELS / "image-qwen3vl/mmproj.gguf")


def test_a_damaged_tower_leaves_text_working(tmp_path):
    shutil.copyfile(MODELS / "image-gemma3/model.gguf", tmp_path / "model.gguf")
    (tmp_path / "mmproj.gguf").write_bytes((MODELS / "image-gemma3/mmproj.gguf").read_bytes()[:9000])
    model = tw.load(tmp_path / "model.gguf", context=64)
    assert model.generate([5], max_new_tokens=2)
    with pytest.raises(UnsupportedError, match="is cut short"):
        model.logits([63] * 16, images=[Image.new("RGB", (9, 9))])


@pytest.mark.parametrize(
    ("others", "chosen"),
    [
        (["mmproj-F32.gguf", "mmproj-F16.gguf", "a-4b-Q8_0.gguf"], "mmproj-F16.gguf"),
        (["mmproj-model-f16.gguf"], "mmproj-model-f16.gguf"),
        (["mmproj-F16.gguf", "b-Q8_0.gguf"], None),
        (["mmproj-b-F16.gguf"], None),
        (["mmproj-b-F16.gguf", "b-Q8_0.gguf", "mmproj-A-4B-Q8_0.gguf"], "mmproj-A-4B-Q8_0.gguf"),
        (["b.gguf", "a-4b.mmproj-f16.gguf"], "a-4b.mmproj-f16.gguf"),
    ],
)
def test_a_tower_in_the_folder_is_taken_only_if_it_can_be_no_other_models(others, chosen):
    assert tower_beside("a-4b-Q4_K_M.gguf", ["a-4b-Q4_K_M.gguf", *others]) == chosen
