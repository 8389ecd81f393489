"""The time that Qwen3-VL's tower takes for a 1920 x 1080 image, beside transformers' with the same random weights.

python benchmarks/image_encoding.py
"""

import statistics
import tempfile
import time

import numpy as np
import torch
import transformers
from PIL import Image
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil

import tilewave as tw
from tilewave.model import parts_of
from tilewave.ops.case import nmse

RUNS = 7
VISION = {"depth": 27, "hidden_size": 1152, "num_heads": 16, "intermediate_size": 4304, "out_hidden_size": 4096}
VISION |= {"patch_size": 16, "num_position_embeddings": 2304, "deepstack_visual_indexes": [8, 16, 24]}
TEXT = {
    "vocab_size": 64,
    "hidden_size": 4096,
    "intermediate_size": 64,
    "num_hidden_layers": 3,
    "num_key_value_heads": 8,
}


def milliseconds(action) -> float:
    times = []
    for _ in range(RUNS):
        started = time.perf_counter()
        action()
        torch.cuda.synchronize()
        times.append(time.perf_counter() - started)
    return 1000 * statistics.median(times)


with torch.device("cuda"):
    config = transformers.AutoConfig.for_model("qwen3_vl", text_config=TEXT, vision_config=VISION)
    model = transformers.AutoModelForImageTextToText.from_config(config, dtype=torch.bfloat16).requires_grad_(False)
with tempfile.TemporaryDirectory() as folder:
    model.save_pretrained(folder)
    encoder = parts_of(tw.load(folder, context=2, draft=None))[1].encoder
    image = Image.fromarray(np.random.default_rng(0).integers(256, size=(108, 192, 3), dtype=np.uint8)).resize(
        (1920, 1080)
    )
    pixels = torch.from_numpy(np.array(encoder.tower.tiles(image)[0].image)).cuda()
    ours = encoder.encode(pixels)[0]

size, halves = {"shortest_edge": 2**16, "longest_edge": 2**24}, [0.5] * 3
inputs = Qwen2VLImageProcessorPil(patch_size=16, size=size, image_mean=halves, image_std=halves)(
    image, return_tensors="pt"
)
values, grid, tower = inputs["pixel_values"].cuda(), inputs["image_grid_thw"].cuda(), model.model.visual
theirs = tower(values, grid).pooler_output
print(f"{len(ours)} tokens: tilewave {milliseconds(lambda: encoder.encode(pixels)):.1f} ms", end=", ")
print(f"transformers with {tower.config._attn_implementation} {milliseconds(lambda: tower(values, grid)):.1f} ms")
exact = tower.float()(values, grid).pooler_output
print(f"NMSE from transformers in float32: tilewave {nmse(ours, exact):.1e}, transformers {nmse(theirs, exact):.1e}")
