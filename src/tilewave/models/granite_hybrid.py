"""Granite 4: Granite 3 with Mamba-2 in most layers, mostly without RoPE, and with a shared MLP beside any experts."""

from tilewave.checkpoints.weights import WeightLoader
from tilewave.layers import mamba2
from tilewave.layers.attention import Attention
from tilewave.layers.config import NORMAL, Config, Heads, without_attention
from tilewave.layers.decoder import Block, Decoder, Mixer
from tilewave.layers.experts import Mixture, read_routing
from tilewave.layers.mamba2 import Mamba2, MambaHeads
from tilewave.layers.mlp import Mlp
from tilewave.models import granite


def build(weights: WeightLoader) -> Decoder:
    checkpoint = weights.checkpoint
    checkpoint.assumed = {"rope.scaling.finetuned": checkpoint.is_gguf}
    checkpoint.expect("mamba_n_groups", 1)  # with more, transformers and llama.cpp disagree on the norm
    config, mamba_heads = Config.read(checkpoint), MambaHeads.read(checkpoint)
    shared = "mlp.shared_experts" if config.has_experts else "mlp"
    names = {"shared_mlp.input_linear": f"{shared}.gate_up_proj", "shared_mlp.output_linear": f"{shared}.down_proj"}
    weights.rename(gguf=mamba2.GGUF_NAMES, safetensors=names | granite.NAMES)
    recurrent = without_attention(checkpoint, config, "mamba", "linear_attention")
    has_rope = checkpoint.get("rope.scaling.finetuned") or checkpoint.get("position_embedding_type") == "rope"
    shared_size = checkpoint.size("shared_intermediate_size", "expert_shared_feed_forward_length", default=0)

    def mixer(layer: WeightLoader, index: int) -> Mixer:
        if recurrent[index]:
            return Mamba2.load(layer / "mamba", config, mamba_heads)
        heads = Heads.read(checkpoint, NORMAL, layer=index)
        scale = granite.attention_scale(checkpoint, heads)
        return Attention.load(layer / "self_attn", config, heads if has_rope else heads.without_rope(), scale=scale)

    def block(layer: WeightLoader, index: int) -> Block:
        if config.has_experts:
            mixture = Mixture.load(layer / "mlp", config, read_routing(checkpoint), shared_size=shared_size)
            return Block.load(layer, config, mixer(layer, index), mixture)
        size = None if checkpoint.is_gguf else shared_size
        return Block.load(layer, config, mixer(layer, index), Mlp.load(layer / "mlp", config, size))

    return granite.with_multipliers(weights, config, block)
