"""The architectures that tilewave runs itself. Each file builds a decoder by asking a `WeightLoader` for tensors."""

from collections.abc import Callable
from typing import NamedTuple, TypeGuard

from tilewave.checkpoints.checkpoint import Checkpoint
from tilewave.checkpoints.safetensors import SafetensorsCheckpoint
from tilewave.checkpoints.weights import WeightLoader
from tilewave.layers.decoder import Decoder
from tilewave.models import (
    deepseek2,
    deepseek4,
    gemma3,
    gemma4,
    glm4moe,
    gpt_oss,
    granite,
    granite_hybrid,
    lfm2,
    llama,
    minimax_m2,
    mistral,
    mistral3,
    mistral4,
    muse_glimmer,
    nemotron_h,
    phi3,
    qwen2,
    qwen3,
    qwen3next,
    qwen4exp,
    rwkv7,
    step35,
)


class Architecture(NamedTuple):
    build: Callable[[WeightLoader], Decoder]
    safetensors: str  # its values of `model_type` in config.json
    gguf: str  # and of `general.architecture`
    fits_float16: bool = False  # whether its models' activations are known to stay under 65504


ARCHITECTURES = (
    Architecture(llama.build, "llama", "llama", fits_float16=True),  # Mistral's and Mixtral's GGUF files say llama too
    Architecture(mistral.build, "mistral mixtral", "", fits_float16=True),
    Architecture(mistral3.build, "ministral3", "mistral3"),
    Architecture(qwen2.build, "qwen2 qwen2_vl qwen2_vl_text qwen2_5_vl qwen2_5_vl_text", "qwen2 qwen2vl"),
    Architecture(qwen3.build, "qwen3 qwen3_vl_text", "qwen3 qwen3vl"),
    Architecture(qwen3.build_mixture, "qwen3_moe qwen3_vl_moe_text", "qwen3moe qwen3vlmoe"),
    Architecture(qwen3next.build, "qwen3_next qwen3_5_text qwen3_5_moe_text", "qwen3next qwen35 qwen35moe"),
    Architecture(qwen4exp.build, "qwen4_exp_text", "qwen4exp"),
    Architecture(gpt_oss.build, "gpt_oss", "gpt-oss"),
    Architecture(gemma3.build, "gemma3_text", "gemma3"),
    Architecture(gemma4.build, "gemma4_text gemma4_unified_text", "gemma4"),
    Architecture(deepseek2.build, "deepseek_v2 deepseek_v3 glm4_moe_lite", "deepseek2"),
    Architecture(deepseek4.build, "deepseek_v4", "deepseek4"),
    Architecture(glm4moe.build, "glm4_moe", "glm4moe"),
    Architecture(granite.build, "granite granitemoe", "granite granitemoe"),
    Architecture(granite_hybrid.build, "granitemoehybrid", "granitehybrid"),
    Architecture(nemotron_h.build, "nemotron_h", "nemotron_h nemotron_h_moe"),
    Architecture(lfm2.build, "lfm2 lfm2_moe", "lfm2 lfm2moe"),
    Architecture(minimax_m2.build, "minimax_m2", "minimax-m2"),
    Architecture(muse_glimmer.build, "muse_glimmer_text", "muse-glimmer"),
    Architecture(phi3.build, "phi3", "phi3"),
    Architecture(mistral4.build, "mistral4", "mistral4"),
    Architecture(step35.build, "step3p5", "step35"),
    Architecture(rwkv7.build, "rwkv7", "rwkv7"),
)
SAFETENSORS = {name: entry for entry in ARCHITECTURES for name in entry.safetensors.split()}
GGUF = {name: entry for entry in ARCHITECTURES for name in entry.gguf.split()}
# These hold one of the above as their text part.
MULTIMODAL = (
    "gemma3",
    "gemma4",
    "gemma4_unified",
    "idefics3",
    "smolvlm",
    "mistral3",
    "muse_glimmer",
    "qwen2_vl",
    "qwen2_5_vl",
    "qwen3_vl",
    "qwen3_vl_moe",
    "qwen3_5",
    "qwen3_5_moe",
    "qwen4_exp",
)


def known(checkpoint: Checkpoint) -> dict[str, Architecture]:
    return GGUF if checkpoint.is_gguf else SAFETENSORS


def architecture(checkpoint: Checkpoint) -> Architecture | None:
    """A multimodal checkpoint is narrowed to its text part."""
    name = checkpoint.settings.get("model_type")
    if isinstance(checkpoint, SafetensorsCheckpoint) and name in MULTIMODAL:
        text = checkpoint.settings.get("text_config") or {}
        name = (
            text.get("model_type", name if name in SAFETENSORS else f"{name}_text") if isinstance(text, dict) else None
        )
        if isinstance(name, str) and name in SAFETENSORS:
            checkpoint.keep_text_part(name)
    return known(checkpoint).get(name) if isinstance(name, str) else None


def needs_transformers(checkpoint: Checkpoint) -> TypeGuard[SafetensorsCheckpoint]:
    """Whether it is safetensors of an architecture that is not listed here."""
    return isinstance(checkpoint, SafetensorsCheckpoint) and not architecture(checkpoint)
