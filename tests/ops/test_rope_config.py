"""`Rope.from_config` against transformers' own rotary modules."""

import copy
from importlib import import_module

import pytest
import torch
import transformers
from transformers.models.gemma3.modeling_gemma3 import Gemma3RotaryEmbedding
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding, rotate_half
from transformers.models.qwen2_vl.modeling_qwen2_vl import Qwen2VLRotaryEmbedding
from transformers.models.qwen3_vl.modeling_qwen3_vl import Qwen3VLTextRotaryEmbedding

import tilewave as tw
from tilewave.ops.case import nmse

SHAPE = {
    "hidden_size": 128,
    "num_attention_heads": 2,
    "head_dim": 64,
    "max_position_embeddings": 128,
    "rope_theta": 5e4,
}
YARN = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}
FACTORS = {"short_factor": [1 + i / 50 for i in range(32)], "long_factor": [1.0 + i for i in range(32)]}
SCALINGS = [
    None,
    {"type": "linear", "factor": 4.0},
    {"type": "dynamic", "factor": 3.0},
    YARN | {"type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0},
    YARN,
    YARN | {"truncate": False, "beta_fast": 4.0, "beta_slow": 0.5},
    YARN | {"mscale": 0.707, "mscale_all_dim": 1.0},
    YARN | {"attention_factor": 0.9},
    FACTORS | {"type": "longrope", "original_max_position_embeddings": 32},
]


def assert_same(old_spelling, config_class, module, positions, **layer):
    config = config_class(**copy.deepcopy(old_spelling))
    x = torch.randn(1, positions.shape[-1], 2, 64, generator=torch.Generator().manual_seed(0))
    cos, sin = (t[:, :, None] for t in module(config)(x, positions, **layer))
    for source in (old_spelling, config, config.to_dict()):
        spec = tw.Rope.from_config(source, seq_len=int(positions.max()) + 1, **layer)
        assert nmse(tw.rope(x, positions, spec), x * cos + rotate_half(x) * sin) < 1e-10


@pytest.mark.parametrize("length", [20, 200])
@pytest.mark.parametrize("scaling", SCALINGS, ids=lambda scaling: scaling and scaling["type"])
def test_scalings(scaling, length):
    assert_same(
        SHAPE | {"rope_scaling": scaling}, transformers.LlamaConfig, LlamaRotaryEmbedding, torch.arange(length)[None]
    )


def test_multimodal():
    positions = torch.randint(100, (3, 1, 30), generator=torch.Generator().manual_seed(0))
    old = SHAPE | {"rope_scaling": {"rope_type": "default", "mrope_section": [14, 9, 9], "mrope_interleaved": True}}
    assert_same(old, transformers.Qwen3VLTextConfig, Qwen3VLTextRotaryEmbedding, positions)

    def sectioned(config):
        def embed(x, positions):
            tables = Qwen2VLRotaryEmbedding(config)(x, positions)
            axes = torch.tensor([0] * 8 + [1] * 12 + [2] * 12).repeat(2).expand(1, 1, 30, 64)
            return [table.gather(0, axes)[0] if table.ndim == 4 else table for table in tables]  # by version

        return embed

    old = SHAPE | {"rope_scaling": {"type": "mrope", "mrope_section": [8, 12, 12]}}
    assert_same(old, transformers.Qwen2VLTextConfig, sectioned, positions)


@pytest.mark.parametrize("layer_type", ["full_attention", "sliding_attention"])
def test_an_embedding_for_each_type_of_layer(layer_type):
    old = SHAPE | {"rope_local_base_freq": 100.0, "rope_scaling": {"rope_type": "linear", "factor": 8.0}}
    assert_same(
        old, transformers.Gemma3TextConfig, Gemma3RotaryEmbedding, torch.arange(50)[None], layer_type=layer_type
    )
    with pytest.raises(tw.TilewaveError, match="layer_type"):
        tw.Rope.from_config(old)


ROTARY_MODULES = {
    "qwen3_moe": "Qwen3Moe",
    "qwen3_next": "Qwen3Next",
    "qwen3_5_text": "Qwen3_5Text",
    "qwen3_5_moe_text": "Qwen3_5MoeText",
    "gpt_oss": "GptOss",
    "gemma4_text": "Gemma4Text",
    "deepseek_v3": "DeepseekV3",
    "glm4_moe_lite": "Glm4MoeLite",
    "glm4_moe": "Glm4Moe",
    "ministral3": "Ministral3",
    "mixtral": "Mixtral",
    "granitemoe": "GraniteMoe",
}


@pytest.mark.parametrize("kind", ROTARY_MODULES)
def test_each_architectures_defaults(kind):
    config = transformers.AutoConfig.for_model(kind, **{"head_dim": 128} if kind == "glm4_moe" else {})
    positions = torch.arange(60)[None]
    given = positions.expand(3, 1, 60) if kind.startswith("qwen3_5") else positions  # as transformers 5.17 needs
    code = import_module(type(config).__module__.replace("configuration_", "modeling_"))
    module = getattr(code, f"{ROTARY_MODULES[kind]}RotaryEmbedding")(config)
    for layer in [{"layer_type": name} for name in set(config.layer_types)] if kind == "gemma4_text" else [{}]:
        cos, sin = (table[:, :, None] for table in module(torch.zeros(1), given, **layer))
        if kind == "gpt_oss":  # which keeps each angle once
            cos, sin = cos.repeat(1, 1, 1, 2), sin.repeat(1, 1, 1, 2)
        x = torch.randn(cos.shape, generator=torch.Generator().manual_seed(0))
        want = x * cos + rotate_half(x) * sin
        if getattr(config, "rope_interleave", False):  # the pairs are neighbours
            x, want = (own.unflatten(-1, (2, -1)).mT.flatten(-2) for own in (x, want))
        for source in (config, config.to_dict()):
            assert nmse(tw.rope(x, positions, tw.Rope.from_config(source, **layer)), want) < 1e-10


def test_partial_rotation():
    assert tw.Rope.from_config(SHAPE | {"partial_rotary_factor": 0.25}).dims == 16


@pytest.mark.parametrize(
    "config", [{}, 5, SHAPE | {"rope_scaling": {"type": "linear"}}, SHAPE | {"rope_scaling": "yarn"}]
)
def test_bad_configs(config):
    with pytest.raises(tw.TilewaveError, match="config"):
        tw.Rope.from_config(config)
