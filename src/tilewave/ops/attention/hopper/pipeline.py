"""The shared memory through which the warps of one program work together: rings of tiles, and a mailbox of jobs."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from tilewave.ops.attention.jobs import Job, Sequence
from tilewave.runtime.compat.gluon import swizzled

CONSUMER_ROWS = gl.constexpr(64)  # of one wgmma
COLUMNS = gl.constexpr(64)  # channels in one block of the swizzled layout
_LETTERS = gl.constexpr(2)  # jobs in the mailbox
_FIRST_POLL = 12  # of a program's 16 barriers. Triton counts up from 0, one for each role.


class Shape(NamedTuple):
    """The constants of one binary."""

    size: gl.constexpr
    main: gl.constexpr  # the head as two powers of two; the tail may be 0
    tail: gl.constexpr
    tail_used: gl.constexpr  # the part of the tail that is multiplied, which may be less than a block
    value_main: gl.constexpr  # V likewise
    value_tail: gl.constexpr
    width: gl.constexpr  # the channels of V's main part that one consumer sums
    v_is_main: gl.constexpr  # V is the main part of K, which is then read once
    rows: gl.constexpr
    keys: gl.constexpr
    box: gl.constexpr  # the keys of one TMA copy: a step, or a piece of a page
    stages: gl.constexpr
    consumers: gl.constexpr
    share_rows: gl.constexpr  # the consumers split the output's channels, too many for one, instead of the rows
    overlap: gl.constexpr  # a step's softmax runs during the previous step's matmul with V
    varlen_keys: gl.constexpr  # all sequences lie along one token axis


class Ring(NamedTuple):
    """Slots that one warp fills and others empty, in turn. Use number n of a ring is slot n % slots."""

    parts: gl.tuple  # buffers, each with the slot as its first axis
    full: gl.shared_memory_descriptor
    empty: gl.shared_memory_descriptor


@gluon.constexpr_function
def accumulator(columns: int) -> gl.NVMMADistributedLayout:
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, columns, 16])


@gluon.jit
def barriers(COUNT: gl.constexpr, ARRIVALS: gl.constexpr) -> gl.shared_memory_descriptor:
    memory = gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())
    for index in gl.static_range(COUNT):
        mbarrier.init(memory.index(index), count=ARRIVALS)
    return memory


@gluon.jit
def tiles(
    dtype: gl.constexpr, COUNT: gl.constexpr, ROWS: gl.constexpr, MAIN: gl.constexpr, TAIL: gl.constexpr
) -> gl.tuple:
    main = gl.allocate_shared_memory(dtype, [COUNT, ROWS, MAIN], swizzled(2))
    if TAIL == 0:
        return (main,)
    else:
        return main, gl.allocate_shared_memory(dtype, [COUNT, ROWS, TAIL], swizzled(2))


@gluon.jit
def new_ring(parts: gl.tuple, READERS: gl.constexpr) -> Ring:
    """The full barriers have a spare at the end, on which the filling warp can wait for its own copies."""
    return Ring(parts, barriers(parts[0].shape[0] + 1, 1), barriers(parts[0].shape[0], READERS))


@gluon.jit
def prevent_hoisting(index: gl.tensor, count: gl.tensor) -> gl.tensor:
    """`index` plus a zero made from a count. Addresses that it sees repeat, the compiler keeps, and spills."""
    return index + (count >> 31)


@gluon.jit
def wait_until_empty(ring: Ring, use: gl.tensor) -> gl.tensor:
    slots: gl.constexpr = ring.empty.shape[0]
    mbarrier.wait(ring.empty.index(use % slots), ((use // slots) & 1) ^ 1)
    return prevent_hoisting(0, use) if slots == 1 else use % slots


@gluon.jit
def wait_until_full(ring: Ring, use: gl.tensor) -> gl.tensor:
    slots: gl.constexpr = ring.empty.shape[0]
    mbarrier.wait(ring.full.index(use % slots), (use // slots) & 1)
    return prevent_hoisting(0, use) if slots == 1 else use % slots


@gluon.jit
def release(ring: Ring, use: gl.tensor) -> None:
    mbarrier.arrive(ring.empty.index(use % ring.empty.shape[0]))


@gluon.constexpr_function
def _poll(consumer: int) -> str:
    """Assembly that opens a scope, and sets `found` in it. The vote tells ptxas that a warp's lanes agree."""
    return f"""{{ .reg .pred found; setp.ne.u32 found, $2, 0; setp.ne.or.u32 found, $3, 0, found;
        bar.red.or.pred found, {_FIRST_POLL + consumer}, 128, found; vote.sync.any.pred found, found, 0xffffffff;"""


@gluon.jit
def in_any_row(flags: gl.tensor, CONSUMER: gl.constexpr) -> gl.tensor:
    """Whether any flag is set, where each thread has one for each of its two rows.

    Gluon's own reduction to a scalar goes through shared memory, which costs a step over a tenth of its time.
    """
    gl.inline_asm_elementwise(_poll(CONSUMER), "=r,=r,r,r", [flags.to(gl.int32)], gl.int32, False, 2)
    return gl.inline_asm_elementwise("selp.u32 $0, 1, 0, found; }", "=r", [], gl.int32, False, 1) != 0


@gluon.jit
def new_mailbox(READERS: gl.constexpr) -> Ring:
    letters = gl.allocate_shared_memory(gl.int32, [_LETTERS + 1, 16], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    return Ring((letters,), barriers(_LETTERS, 1), barriers(_LETTERS, READERS))


@gluon.jit
def new_weights(dtype: gl.constexpr, KEYS: gl.constexpr) -> Ring:
    """One slot for a step's weights, and for each row's rescaling factor, maximum and sum."""
    per_row = gl.allocate_shared_memory(gl.float32, [3, CONSUMER_ROWS], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    return new_ring((tiles(dtype, 1, CONSUMER_ROWS, KEYS, 0)[0], per_row), 1)


@gluon.jit
def _fields() -> gl.tensor:
    """The places in a letter. Every thread holds them all, so picking one costs no instruction."""
    return gl.arange(0, 16, gl.BlockedLayout([16], [32], [gl.num_warps()], [0]))


@gluon.jit
def post(mailbox: Ring, use: gl.tensor, job: Job) -> None:
    values = job.sequence + job[1:]
    letter = _fields()
    for index in gl.static_range(len(values)):
        letter = gl.where(_fields() == index, values[index], letter)
    slot = wait_until_empty(mailbox, use)
    # Lane 0 alone arrives, so the others write to a spare slot. A branch would cost the loops their uniform registers.
    lane = gl.inline_asm_elementwise("mov.u32 $0, %laneid;", "=r", [], gl.int32, False, 1)
    mailbox.parts[0].index(gl.where(lane == 0, slot, _LETTERS)).store(letter)
    mbarrier.arrive(mailbox.full.index(slot))


@gluon.jit
def read(mailbox: Ring, use: gl.tensor) -> Job:
    """A job, which can be read again until it is released. One with no splits says that there are no more."""
    fields = _fields()
    letter = mailbox.parts[0].index(wait_until_full(mailbox, use)).load(fields.type.layout)
    v = ()  # type: gl.tuple
    for index in gl.static_range(15):
        v = v + (gl.sum(gl.where(fields == index, letter, 0), 0),)
    return Job(Sequence(*v[:7]), *v[7:])
