"""gpt-oss: attention with sinks, a window in every second layer, and experts with biases and a clamped gate."""

import torch

from tilewave.checkpoints.weights import WeightLoader
from tilewave.formats.qtensor import Stored
from tilewave.layers.attention import Attention
from tilewave.layers.config import NEOX, Config, Heads, pattern, sliding_windows
from tilewave.layers.decoder import Block, Decoder
from tilewave.layers.experts import Experts, Mixture, Router, Stack, read_routing
from tilewave.ops.linear.problem import CLAMP, CLAMPED_SLOPE


def build(weights: WeightLoader) -> Decoder:
    checkpoint = weights.checkpoint
    weights.rename(safetensors={"router": "gate"})
    checkpoint.assumed = {"rms_norm_eps": 1e-5, "head_dim": 64, "sliding_window": 128}
    checkpoint.expect("swiglu_limit", CLAMP)
    checkpoint.expect("swiglu_alpha", CLAMPED_SLOPE)
    config, heads = Config.read(checkpoint, gate="clamped"), Heads.read(checkpoint, NEOX)
    windows = sliding_windows(
        checkpoint, config, pattern(checkpoint, config, "attention.sliding_window_pattern", period=2)
    )
    routing = read_routing(checkpoint)

    def block(layer: WeightLoader, index: int) -> Block:
        attention = Attention.load(layer / "self_attn", config, heads, window=windows[index], sinks=True)
        interleaved = not checkpoint.is_gguf and layer.has("mlp.experts.gate_up_proj")
        experts = (_interleaved_experts if interleaved else Experts.load)(
            layer / "mlp.experts", config, routing.experts
        )
        return Block.load(layer, config, attention, Mixture(Router.load(layer / "mlp", config, routing), experts))

    return Decoder.load(weights, config, block)


def _interleaved_experts(weights: WeightLoader, config: Config, count: int) -> Experts:
    """In safetensors the gate rows are the even ones, and weights that are not quantized are transposed."""
    inner, outer = weights.checkpoint.size("intermediate_size"), config.hidden_size

    def stack(name: str, outputs: int, inputs: int, rows: torch.Tensor) -> Stack:
        stored = weights.info(name)
        weight: Stored
        if stored and stored.format and stored.format.fused:
            weight = weights.matrices({name: outputs}, inputs, stacked=count)[0][:, rows]
        else:
            weight = weights.tensor(name, count, inputs, outputs).mT[:, rows].contiguous()
        return Stack(weight, weights.tensor(f"{name}_bias", count, outputs)[:, rows])

    gate_up = stack("gate_up_proj", 2 * inner, outer, torch.arange(2 * inner, device="cpu").view(-1, 2).T.flatten())
    down = stack("down_proj", outer, inner, torch.arange(outer, device="cpu"))
    return Experts([gate_up], config.gate, down)
