"""RWKV-7: no attention, but a recurrence and a feed-forward network that each blend a token with the one before."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import group_norm, layer_norm, normalize

from tilewave.checkpoints.weights import WeightLoader
from tilewave.layers.batch import Batch
from tilewave.layers.cache import RecurrentState
from tilewave.layers.config import Config
from tilewave.layers.decoder import Decoder
from tilewave.layers.linear import Linear
from tilewave.ops.convolve import convolve
from tilewave.ops.recurrent import layer_recurrence

_BLENDS = "rwkvag"
_RANKS = {"w": ("decay", "decay"), "a": ("a", "iclr"), "v": ("v", "value_residual_mix"), "g": ("gate", "gate")}
_GGUF_NAMES = {
    **{"token_embd_norm": "model.layers.0.pre_norm", "attn_norm": "attn_norm", "attn_norm_2": "ffn_norm"},
    **{f"time_mix_{name}": f"attn.{name[0]}_proj" for name in ("receptance", "key", "value", "output")},
    **{f"time_mix_{name}.weight": f"attn.{name}" for name in ("k_k", "k_a", "r_k", "lerp_fused")},
    **{f"time_mix_{name}0.weight": f"attn.{name}_lora.lora.2.bias" for name in _RANKS},
    **{f"time_mix_{name}{ours}": f"attn.{name}_lora.lora.{theirs}" for name in _RANKS for ours, theirs in ("10", "22")},
    **{"time_mix_ln": "attn.g_norm", "channel_mix_lerp_k.weight": "ffn.x_k"},
    **{"channel_mix_key": "ffn.key", "channel_mix_value": "ffn.value"},
}

Transform = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class RwkvBlock:
    head_size: int
    norms: dict[str, Transform]
    linears: dict[str, Linear]
    vectors: dict[str, Tensor]

    @property
    def cache_spec(self) -> RecurrentState:
        width, size = len(self.vectors["k_k"]), self.head_size
        return RecurrentState(((1, width), (width // size, size, size), (1, width)))

    def __call__(self, x: Tensor, batch: Batch, cache: list[Tensor]) -> Tensor:
        x = self.linears["o"](self._mix_time(self.norms["attn"](x), batch, *cache[:2]), residual=x)
        normed = self.norms["ffn"](x)
        inner = self.linears["key"](normed.lerp(self._previous(normed, batch, cache[2]), self.vectors["ffn"]))
        return self.linears["value"](inner.relu().square(), residual=x)

    def _previous(self, x: Tensor, batch: Batch, last: Tensor) -> Tensor:
        shift = partial(convolve, batch.by_sequence(x), self.vectors["shift"], last)
        return batch.recur(shift).flatten(0, 1)

    def _mix_time(self, x: Tensor, batch: Batch, last: Tensor, state: Tensor) -> Tensor:
        blended = dict(zip(_BLENDS, x.lerp(self._previous(x, batch, last), self.vectors["blends"]), strict=True))

        def low_rank(name: str, between: Transform = torch.positive) -> Tensor:
            return self.linears[f"{name}2"](between(self.linears[f"{name}1"](blended[name])))

        def heads(values: Tensor) -> Tensor:
            return values.unflatten(-1, (-1, self.head_size))

        r, k, v = (self.linears[name](blended[name]) for name in "rkv")
        decay = (low_rank("w", torch.tanh).float().sigmoid() / -(torch.e**0.5)).exp()
        rate = low_rank("a").sigmoid()
        removed = normalize(heads(k * self.vectors["k_k"]).float(), dim=-1).flatten(1)
        k = k * (1 + (rate - 1) * self.vectors["k_a"])
        if "v1" in self.linears:
            v = v.lerp(batch.carried["first values"], low_rank("v").sigmoid())
        else:
            batch.carried["first values"] = v
        flat = {"r": r, "k": k, "v": v, "decay": decay, "a": -removed, "b": removed * rate}
        inputs = {name: batch.by_sequence(heads(values)) for name, values in flat.items()}
        out = batch.recur(partial(layer_recurrence, "rwkv7", inputs, state, scale=1.0))
        bonus = heads(r * k * self.vectors["r_k"]).sum(2, keepdim=True) * heads(v)
        return (self.norms["heads"](out.view(x.shape)) + bonus.flatten(1)) * low_rank("g", torch.sigmoid)


def build(weights: WeightLoader) -> Decoder:
    checkpoint = weights.checkpoint
    weights.rename(gguf=_GGUF_NAMES, safetensors={"embeddings": "embed_tokens"})
    checkpoint.expect("hidden_act", "sqrelu")
    checkpoint.expect("attn", None)
    checkpoint.assumed = {"max_position_embeddings": 2**20}
    config = Config.read(checkpoint, gate=None)
    width, size = config.hidden_size, checkpoint.size("head_dim", "wkv.head_size", default=64)
    epsilon = checkpoint.factor("norm_eps", "attention.layer_norm_epsilon", default=1e-5)
    inner = checkpoint.size("intermediate_size", default=4 * width)

    def affine(module: WeightLoader) -> dict[str, Tensor]:
        return {name: module.tensor(name, width) for name in ("weight", "bias") if name == "weight" or module.has(name)}

    def norm(module: WeightLoader) -> Transform:
        return partial(layer_norm, normalized_shape=(width,), eps=epsilon, **affine(module))

    def block(layer: WeightLoader, index: int) -> RwkvBlock:
        attn = layer / "attn"
        norms = {name: norm(layer / f"{name}_norm") for name in ("attn", "ffn")}
        norms["heads"] = partial(group_norm, num_groups=width // size, eps=size * epsilon, **affine(attn / "g_norm"))
        linears = {name: Linear.load(attn, {f"{name}_proj": width}, width) for name in "rkvo"}
        for name, (theirs, ours) in _RANKS.items():
            rank = checkpoint.size(f"{theirs}_low_rank_dim", f"attention.{ours}_lora_rank")
            if index == 0 and name == "v":
                attn.skip("v_lora")
                continue
            linears[f"{name}1"] = Linear.load(attn, {f"{name}_lora.lora.0": rank}, width)
            linears[f"{name}2"] = Linear.load(attn, {f"{name}_lora.lora.2": width}, rank)
        linears["key"] = Linear.load(layer, {"ffn.key": inner}, width)
        linears["value"] = Linear.load(layer, {"ffn.value": width}, inner)
        vectors = {name: attn.tensor(name, width) for name in ("k_k", "k_a")} | {"ffn": layer.tensor("ffn.x_k", width)}
        vectors["r_k"] = attn.tensor("r_k", *((width,) if checkpoint.is_gguf else (width // size, size))).flatten()
        if attn.has("lerp_fused"):
            vectors["blends"] = attn.tensor("lerp_fused", len(_BLENDS), 1, width)
        else:
            vectors["blends"] = torch.stack([attn.tensor(f"x_{name}", 1, width) for name in _BLENDS])
        vectors["shift"] = torch.tensor([[1.0] * width, [0.0] * width], device=layer.device)
        return RwkvBlock(size, norms, linears, vectors)

    first_norm = norm(weights / "model.layers.0.pre_norm")
    return Decoder.load(weights, config, block, prologue=lambda x, _: first_norm(x), norm=norm(weights / "model.norm"))
