"""What a step costs, in steps of one token. The curves were fitted on an H100, and on two cores of an AMD EPYC."""

from tilewave.engine import buckets
from tilewave.engine.drafting.planner import StepCost
from tilewave.layers.cache import RecurrentState
from tilewave.layers.decoder import Decoder


def step_cost(decoder: Decoder, pads: bool) -> StepCost:
    is_recurrent = any(isinstance(spec, RecurrentState) for spec in decoder.cache_specs)

    def cost(tokens: int, sequences: int) -> float:
        rows = buckets.at_least(tokens) if pads else tokens
        if rows == 1:
            return 1.0
        dense = 1.27 + 0.026 * rows if decoder.device.type == "cuda" else 1.3 + 0.15 * rows
        experts = rows**0.42 if decoder.device.type == "cuda" else rows**0.8
        replay = 0.05 + 0.02 * sequences if is_recurrent and tokens > sequences else 0.0  # of the accepted tokens
        return (max(dense, experts) if decoder.config.has_experts else dense) + replay

    return cost
