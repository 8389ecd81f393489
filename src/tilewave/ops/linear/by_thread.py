"""Device functions in Gluon that load whole units, into tensors with one element for each thread."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from tilewave.kernels.addressing import row_start
from tilewave.kernels.dequantize import Planes, scale_index


@gluon.constexpr_function
def _by_thread(warps: int, words: int) -> gl.BlockedLayout:
    """Of [threads, words]."""
    return gl.BlockedLayout([1, words], [32, 1], [warps, 1], [1, 0])


@gluon.jit
def load_words(
    starts: gl.tensor, inside: gl.tensor, COUNT: gl.constexpr, ONCE: gl.constexpr, SPREAD: gl.constexpr = 1
) -> gl.tuple:
    """Each thread's run of words, as a tensor for each word. Its vectors of four words lie SPREAD vectors apart."""
    WIDTH: gl.constexpr = min(COUNT, 4)
    wide: gl.constexpr = _by_thread(gl.num_warps(), WIDTH)
    pointers = gl.convert_layout(starts, gl.SliceLayout(1, wide), assert_trivial=True)[:, None]
    pointers += gl.arange(0, WIDTH, gl.SliceLayout(0, wide))[None, :]
    if inside is None:
        mask = gl.full(pointers.shape, True, gl.int1, wide)
    else:
        mask = gl.convert_layout(inside, gl.SliceLayout(1, wide), assert_trivial=True)[:, None]
    words = ()  # type: gl.tuple
    for first in gl.static_range(0, COUNT, WIDTH):
        run = gl.load(
            pointers + first * SPREAD, mask, 0, eviction_policy="evict_first" if ONCE and first + WIDTH == COUNT else ""
        )
        if WIDTH == 1:
            parts = (run.reshape(run.shape[0]),)  # type: gl.tuple
        elif WIDTH == 2:
            parts = run.split()
        else:
            even, odd = run.reshape(run.shape[0], 2, 2).split()
            parts = (even.split()[0], odd.split()[0], even.split()[1], odd.split()[1])
        for index in gl.static_range(WIDTH):
            words = words + (gl.convert_layout(parts[index], starts.type.layout, assert_trivial=True),)
    return words


@gluon.jit
def threads() -> gl.tensor:
    return gl.arange(0, 32 * gl.num_warps(), gl.BlockedLayout([1], [32], [gl.num_warps()], [0]))


@gluon.jit
def load_unit(planes: Planes, place: gl.tuple, unit: gl.tensor, inside: gl.tensor, ONCE: gl.constexpr) -> gl.tuple:
    """The low words, the high words and the factors."""
    low = load_words(row_start(planes.low, place) + unit * planes.low_bits, inside, planes.low_bits, ONCE)
    high = low
    if planes.high_bits > 0:
        high = load_words(row_start(planes.high, place) + unit * planes.high_bits, inside, planes.high_bits, ONCE)
    scales = gl.load(row_start(planes.scales, place) + scale_index(planes, unit), inside, 0)
    subs = gl.load(row_start(planes.subs, place) + unit, inside, 0) if planes.groups > 0 else scales
    return low, high, (scales, subs)
