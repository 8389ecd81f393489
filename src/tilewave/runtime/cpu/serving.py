"""A thread that runs programs when a GPU asks for them, by writing a number to a word of shared memory.

It never enters Python, so no GPU can be left waiting for the GIL. It sleeps between steps. During one, its whole team
stays in a single parallel region, since OpenMP lets a second team's threads fall asleep almost at once.
"""

import ctypes
import threading
from array import array

from tilewave.runtime.cpu import ir, jit, team
from tilewave.runtime.cpu.ir import Value, Variable, when
from tilewave.runtime.cpu.isa import Isa
from tilewave.runtime.cpu.recording import Program
from tilewave.runtime.cpu.tasks import Routine

DONE, END_OF_STEP, _FIRST_PROGRAM = 0, 1, 2  # what the word may hold

_MOST_PROGRAMS = 2**16
_MOST_IN_A_STEP = 2**12
_YIELDS = 2**13  # which outlast a GPU's work between two programs
# The words of the control block. A semaphore takes the first ones.
_WORD, _PROGRAMS, _THREADS, _WORK, _CONTROL_WORDS = range(8, 13)


class Server:
    def __init__(self, word: int, isa: Isa) -> None:
        """`word` is the address of an int32. The server sets it to `DONE` after each request."""
        self._libc, self._programs = ctypes.CDLL(None), list[Program]()
        self._table = array("q", bytes(16 * _MOST_PROGRAMS))  # each program's address and size
        self._control = control = array("q", bytes(8 * _CONTROL_WORDS))
        self._semaphore = ctypes.c_void_p(control.buffer_info()[0])
        self._libc.sem_init(self._semaphore, 0, 0)
        serve, control[_WORK] = (jit.address(routine.source, isa) for routine in ROUTINES)
        control[_WORD], control[_PROGRAMS] = word, self._table.buffer_info()[0]
        function = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(serve)
        self._thread = threading.Thread(target=function, args=[self._semaphore], name="tilewave-host", daemon=True)
        self._thread.start()

    def add(self, program: Program) -> int:
        """The number by which it is asked for."""
        number, (address, length) = _FIRST_PROGRAM + len(self._programs), program.words.buffer_info()
        self._table[2 * number], self._table[2 * number + 1] = address, 8 * length
        self._programs.append(program)
        return number

    def begin_step(self, threads: int) -> None:
        """It serves requests until one is `END_OF_STEP`. Steps may be announced ahead."""
        self._control[_THREADS] = min(threads, team.MOST_THREADS)
        self._libc.sem_post(self._semaphore)

    def close(self) -> None:
        """Once every step has ended."""
        self.begin_step(0)
        self._thread.join()


def _word(control: Value, index: int, kind: str = "i64") -> Value:
    return (control + 8 * index).load(kind)


def _serve(control: Value) -> None:
    """The team shares the control block's address, the count of requests so far, and a list of them."""
    requests = ir.stack(team.LINE + 4 * _MOST_IN_A_STEP)
    with ir.repeat(lambda: ir.constant(1, "i1")), when(ir.call("sem_wait", "i32", 0, control).equals(0)):
        threads = _word(control, _THREADS)
        ir.return_if(threads.equals(0))
        requests.store(ir.constant(0, "i64"))
        team.start(_word(control, _WORK, "ptr"), control, requests, threads, ir.stack(8))


def _work(shared: Value) -> None:
    """The first thread listens to the GPU, and lists its requests for the others."""
    control, requests = shared.load("ptr"), (shared + 8).load("ptr")
    word, thread = _word(control, _WORD, "ptr"), ir.call("omp_get_thread_num", "i32", 0).to("i64")
    served, items, stalled = Variable(0), Variable(0), (shared + 24).load("ptr")
    with ir.repeat(lambda: ir.constant(1, "i1")):
        listed = requests + (team.LINE + 4 * (served.value % _MOST_IN_A_STEP))
        with when(thread.equals(0)):
            team.wait(lambda: team.atomic_load(word, "i32").equals(DONE), stalled, _YIELDS)
            listed.store(team.atomic_load(word, "i32"))
            ir.statement(f"store atomic {served.value + 1}, {requests} release, align 8")
        team.wait(lambda: team.atomic_load(requests) <= served.value, stalled, _YIELDS)
        number = listed.load("i32").to("i64")
        program = _word(control, _PROGRAMS, "ptr") + 16 * number  # which is empty for the end of a step
        items.value = team.run_table(shared, program.load("ptr"), (program + 8).load("i64"), items.value)
        with when(thread.equals(0)):
            ir.statement(f"store atomic i32 {DONE}, {word} release, align 4")
        ir.return_if(number.equals(END_OF_STEP))
        served.value += 1


ROUTINES = Routine(_serve, ("ptr",)), Routine(_work, ("ptr",))
