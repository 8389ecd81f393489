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
        if decoder.device.type == "cuda" and not decoder.host_weights:
            dense, experts = 1.27 + 0.026 * rows, min(0.82 + 0.18 * rows, 0.92 * rows**0.49)  # few tokens share none
        else:
            dense, experts = 1.0 + 0.14 * rows, rows**0.75
        replay = 0.1 + 0.03 * sequences if is_recurrent and tokens > sequences else 0.0  # of the accepted tokens
        return (experts if decoder.config.has_experts else dense) + replay

    return cost
