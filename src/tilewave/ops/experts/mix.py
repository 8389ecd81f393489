"""The kernel that weighs each token's products by their routing weights."""

import triton
import triton.language as tl

from tilewave.kernels.addressing import Rows, load_floats, row_start, store_rows
from tilewave.kernels.overlap import pdl_wait


@triton.jit
def mix(
    products: Rows,
    routing_weights: Rows,
    shared: Rows,
    residual: Rows,
    out: Rows,
    CHOSEN: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """Add up a token's products in a fixed order."""
    pdl_wait(USE_PDL)
    token, channels = tl.program_id(0) + tl.arange(0, 1), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros([1, BLOCK], tl.float32)
    for index in tl.static_range(CHOSEN + (shared is not None)):
        place = (token, token * 0 + index)
        if index < CHOSEN:
            term = load_floats(products, place, None, channels, SIZE)
        else:
            term = load_floats(shared, (token,), None, channels, SIZE)
        total += term * tl.load(row_start(routing_weights, place))[:, None]
    if residual is not None:
        total += load_floats(residual, (token,), None, channels, SIZE)
    store_rows(out, row_start(out, (token,)), token >= 0, channels, SIZE, total)
