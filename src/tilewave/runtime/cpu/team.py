"""Runs a table of tasks on PyTorch's own OpenMP threads, which sleep between calls. A second team would fight them.

Each thread has a run of every task's items, and takes from the others' once that is done. A task ends when its items
are done, and not when every thread has arrived, so a thread that has lost its core holds up only the item that it has.
"""

import ctypes
import os
import time
from array import array
from collections.abc import Callable
from functools import cache, partial

import torch

from tilewave.runtime.cpu import ir, jit
from tilewave.runtime.cpu.ir import Value, Variable, when
from tilewave.runtime.cpu.isa import Isa
from tilewave.runtime.cpu.tasks import HEADER_WORDS, Routine

MOST_THREADS = 512
LINE = 128  # bytes between counters, so that no two share a pair of cache lines
_PATIENCE = 8  # pauses before a thread takes others' items, which are mostly about to be done
_SPINS, _YIELDS, _SLEEP_MICROSECONDS = 2**11, 2**6, 50  # how a thread waits, in that order
_JUDGED_SECONDS, _MOST_STALLED, _RETRY_SECONDS = 0.1, 0.2, 2.0


class _Headcount:
    """A thread that shares its core with another program keeps stalling the rest, so the team does without one."""

    def __init__(self) -> None:
        self._left_out = 0
        self._changed = 0.0
        self._seconds = self._stalled = 0.0  # since it was last judged

    def threads(self) -> int:
        if self._left_out and time.monotonic() > self._changed + _RETRY_SECONDS:
            self._left_out, self._changed = self._left_out - 1, time.monotonic()
        return max(min(torch.get_num_threads(), MOST_THREADS) - self._left_out, 1)

    def count(self, seconds: float, stalled: float) -> None:
        self._seconds += seconds
        self._stalled += stalled
        if self._seconds > _JUDGED_SECONDS:
            if self._stalled > _MOST_STALLED * self._seconds:
                self._left_out, self._changed = self._left_out + 1, time.monotonic()
            self._seconds = self._stalled = 0.0


headcount = _Headcount()


def run(words: "array[int]", is_parallel: bool, isa: Isa, *, is_step: bool = False) -> None:
    """The GIL is released meanwhile, and a signal takes effect afterwards.

    `is_step` says that the tasks are a whole short step, in which a long wait can only mean a lost core.
    """
    threads, (address, length) = headcount.threads() if is_parallel else 1, words.buffer_info()
    stalled, started = ctypes.c_int64(), time.perf_counter()
    _starter(isa)(address, 8 * length, threads, ctypes.addressof(stalled))
    if is_step and threads > 1:
        headcount.count(time.perf_counter() - started, stalled.value / 1e9 / (threads - 1))


@cache
def _starter(isa: Isa) -> Callable[[int, int, int, int], None]:
    # A child has none of the team's threads, and OpenMP would wait for them for good, in PyTorch's ops too.
    os.register_at_fork(after_in_child=partial(torch.set_num_threads, 1))
    entry, work = (jit.address(routine.source, isa) for routine in ROUTINES)
    return partial(ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 5)(entry), work)


def start(work: Value, first: Value, second: Value, threads: Value, stalled: Value) -> None:
    """The threads share a line of `work`'s four arguments, one with the count of done items, and a cursor each."""
    shared = ir.stack((2 + MOST_THREADS) * LINE)
    for index, word in enumerate((first, second, threads, stalled)):
        (shared + 8 * index).store(word)
    for line in ir.each(1, 2 + threads):
        (shared + line * LINE).store(ir.constant(0, "i64"))
    with when(threads > 1):
        ir.call("GOMP_parallel", "void", 0, work, shared, threads.to("i32"), ir.constant(0, "i32"))
    with when(threads <= 1):
        ir.call(work, "void", 0, shared)


def _work(shared: Value) -> None:
    run_table(shared, shared.load("ptr"), (shared + 8).load("i64"), ir.constant(0, "i64"))


def run_table(shared: Value, table: Value, size: Value, earlier_items: Value) -> Value:
    """One thread's part. Returns the count of items so far.

    Items are numbered through all the tasks, so cursors only rise, and a late thread finds nothing to take.
    """
    threads = (shared + 16).load("i64")
    done, thread = shared + LINE, ir.call("omp_get_thread_num", "i32", 0).to("i64")
    place, before = Variable(0), Variable(earlier_items)
    with ir.repeat(lambda: place.value < size):
        task, base, turn = table + place.value, before.value, Variable(0)
        items = (task + 8).load("i64")

        def is_open() -> Value:
            return atomic_load(done) < base + items

        with ir.repeat(lambda: (turn.value < threads) & is_open()):
            owner = (thread + turn.value) % threads
            first, end = ((items * index + threads - 1) // threads for index in (owner, owner + 1))
            with when(first < end):
                finished = _take(task, shared + (2 + owner) * LINE, base, base + first, base + end)
                with when(finished > 0):
                    ir.instruction("i64", 0, f"atomicrmw add {done}, {finished} release")
            pauses = Variable(ir.where(turn.value.equals(0), _PATIENCE, 0))
            with ir.repeat(lambda: (pauses.value > 0) & is_open()):
                _pause()
                pauses.value -= 1
            turn.value += 1
        wait(is_open, (shared + 24).load("ptr"))
        before.value += items
        place.value += (task + 16).load("i64")
    return before.value


def _take(task: Value, cursor: Value, base: Value, first: Value, end: Value) -> Value:
    """Do the items of one thread's run until none is left, and return how many that were."""
    finished, seen = Variable(0), Variable(atomic_load(cursor))
    with ir.repeat(lambda: seen.value < end):
        expected = seen.value
        item = ir.maximum(expected, first)
        exchange = ir.instruction("{i64, i1}", 0, f"cmpxchg {cursor}, {expected}, {item + 1} acquire acquire")
        with when(ir.instruction("i1", 0, f"extractvalue {exchange}, 1")):
            ir.call(task.load("ptr"), "void", 0, task + 8 * HEADER_WORDS, item - base)
            finished.value += 1
        seen.value = atomic_load(cursor)
    return finished.value


def wait(is_waiting: Callable[[], Value], stalled: Value, yields: int = _YIELDS) -> None:
    """After a while the core is given up, so that the thread which is waited for can have it. That time is counted."""
    rounds = Variable(0)
    with ir.repeat(lambda: (rounds.value < _SPINS) & is_waiting()):
        _pause()
        rounds.value += 1
    with when(is_waiting()):
        started = _nanoseconds()
        with ir.repeat(is_waiting):
            ir.call("sched_yield", "i32", 0)
            rounds.value += 1
            with when(rounds.value > _SPINS + yields):
                ir.call("usleep", "i32", 0, ir.constant(_SLEEP_MICROSECONDS, "i32"))
        ir.instruction("i64", 0, f"atomicrmw add {stalled}, {_nanoseconds() - started} monotonic")


def _nanoseconds() -> Value:
    now = ir.stack(16)
    ir.call("clock_gettime", "i32", 0, ir.constant(time.CLOCK_MONOTONIC, "i32"), now)
    return now.load("i64") * 10**9 + (now + 8).load("i64")


def atomic_load(address: Value, kind: str = "i64") -> Value:
    return ir.instruction(kind, 0, f"load atomic {kind}, {address} acquire, align {ir.BITS[kind] // 8}")


def _pause() -> None:
    if ir.isa().name == "neon":
        ir.call("llvm.aarch64.isb", "void", 0, ir.constant(15, "i32"))  # `yield` takes no time on most cores
    else:
        ir.call("llvm.x86.sse2.pause", "void", 0)


ROUTINES = Routine(start, ("ptr", "ptr", "i64", "i64", "ptr")), Routine(_work, ("ptr",))
