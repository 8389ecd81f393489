"""A `read_streams` call, checked."""

from dataclasses import dataclass

import torch

from tilewave.ops.linear.problem import weight_name
from tilewave.runtime.dispatch import TensorSpecs
from tilewave.runtime.tensor_spec import FLOATS, TensorSpec

MAX_STREAMS, MAX_SIZE, MAX_RANK = 8, 4096, 512


@dataclass(frozen=True)
class Read:
    """First each stream gains `output` times twice the sigmoid of its share, and is normed.

    `down` takes all the normed streams to `rank` values, and then to the next shares. The SiLU of those values, times
    `up`, gates each normed stream through a sigmoid. The input is the sum of the gated streams.
    """

    streams: TensorSpec
    norm: TensorSpec  # [S, D]
    epsilon: float
    down: list[TensorSpec]  # [rows, S, D], whose rows follow one another
    up: TensorSpec  # [S x D, rank]
    output: TensorSpec | None  # [T, D]
    shares: TensorSpec | None  # [T, S]
    written: TensorSpec | None
    out: TensorSpec
    next_shares: TensorSpec

    @property
    def results(self) -> list[TensorSpec]:
        return [self.out, self.next_shares, *filter(None, [self.written])]


def check(buffers: TensorSpecs, settings: tuple[int, float]) -> Read:
    streams = buffers["streams"].expect(FLOATS, "tokens", "streams", "size")
    tokens, count, size = streams.shape
    down, up = [buffers[weight_name(index)] for index in range(settings[0])], buffers["up"]
    output, shares = buffers.get("output"), buffers.get("shares")
    return Read(
        streams=streams,
        norm=buffers["norm"].expect(FLOATS, count, size),
        epsilon=float(settings[1]),
        down=down,
        up=up,
        output=output and output.expect(FLOATS, tokens, size),
        shares=shares and shares.expect(FLOATS, tokens, count),
        written=output and TensorSpec.new("written", streams.shape, streams.dtype),
        out=TensorSpec.new("out", (tokens, size), streams.dtype),
        next_shares=TensorSpec.new(
            "next_shares", (tokens, sum(weight.shape[0] for weight in down) - up.shape[1]), torch.float32
        ),
    )
