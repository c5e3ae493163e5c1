"""How threads share a task, without the GIL.

Each thread gets a fixed range of the units, so that it touches the same memory in every pass. When its own range is
done, it takes units from the other threads' ranges. So the launching thread never waits for a worker to wake up, but
only for units that a worker has already begun. `abi` defines the layout of the shared state.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from normserve.backends.cpu import abi, processor
from normserve.backends.cpu.abi import ACTIVE, ASLEEP, END, LINE, NEXT, OWNED, POSTED, THREADS, WAKE_LOCK, WORKERS
from normserve.backends.cpu.jit.intrinsics import WORDS, Routine, subroutine, udivmod
from normserve.backends.cpu.jit.simd import INT64, call

IDLE_YIELDS = 400
"""How many times an idle worker yields before it sleeps. That takes about 100 µs, a few times the cost of waking it."""
SPINS = 200_000
"""How many times a launch polls for its workers to finish before it yields, which can cost a whole time slice."""

_INT32 = ir.IntType(32)
_yield = types.ExternalFunction("sched_yield", types.int32())
_sleep_on = types.ExternalFunction("PyThread_acquire_lock", types.int32(types.int64, types.int32))
_wake = types.ExternalFunction("PyThread_release_lock", types.void(types.int64))


def _atomic(operation: str) -> Any:
    def emit(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> ir.Value:
        return builder.atomic_rmw(operation, *arguments, "seq_cst")

    return intrinsic(lambda context, word, value: (types.int64(WORDS, types.int64), emit))


_fetch_add, _exchange = _atomic("add"), _atomic("xchg")


@intrinsic
def _atomic_load(context: Any, word: Any) -> Any:
    return types.int64(WORDS), lambda context, builder, _, arguments: builder.load_atomic(arguments[0], "seq_cst", 8)


@intrinsic
def _run_unit(context: Any, task: Any, addresses: Any, unit: Any) -> Any:
    def emit(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> None:
        task, addresses, unit = arguments
        kind = ir.FunctionType(ir.VoidType(), [task.type, INT64, INT64])
        routine = builder.inttoptr(builder.load(builder.gep(task, [INT64(abi.ROUTINE)])), kind.as_pointer())
        builder.call(routine, [builder.gep(task, [INT64(abi.ARGUMENTS)]), addresses, unit])
        if processor.STREAMS:  # Non-temporal stores are not ordered with the later ones that say the work is done.
            call(builder, "llvm.x86.sse.sfence", ir.VoidType())

    return types.void(WORDS, types.int64, types.int64), emit


@intrinsic
def _words_at(context: Any, address: Any) -> Any:
    return WORDS(types.int64), lambda context, builder, _, arguments: builder.inttoptr(arguments[0], INT64.as_pointer())


@intrinsic
def _address_of(context: Any, words: Any) -> Any:
    return types.int64(WORDS), lambda context, builder, _, arguments: builder.ptrtoint(arguments[0], INT64)


@intrinsic
def _run_on_team(context: Any, start: Any, member: Any, state: Any) -> Any:
    """`GOMP_parallel(member, state, 0, 0)`. It asks for the team's usual size, since libgomp ends any spare threads."""

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> None:
        start, member, state = arguments
        kind = ir.FunctionType(ir.VoidType(), [INT64, state.type, _INT32, _INT32])
        builder.call(builder.inttoptr(start, kind.as_pointer()), [member, state, _INT32(0), _INT32(0)])

    return types.void(types.int64, types.int64, WORDS), emit


@intrinsic
def _thread_number(context: Any, function: Any) -> Any:
    """Calls `omp_get_thread_num` at the given address."""

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> ir.Value:
        pointer = builder.inttoptr(arguments[0], ir.FunctionType(_INT32, []).as_pointer())
        return builder.sext(builder.call(pointer, []), INT64)

    return types.int64(types.int64), emit


@subroutine
def _take_units(state: Any, index: int) -> None:
    """Run the units of thread `index`'s range, then whatever is left of the other threads' ranges."""
    task = _words_at(state[abi.TASK])
    for _ in range(state[THREADS]):
        thread = state + (WORKERS + index * LINE)
        while _atomic_load(thread + NEXT) < thread[END]:
            unit = _fetch_add(thread + NEXT, 1)
            if unit < thread[END]:
                _run_unit(task, state[abi.ADDRESSES], unit)
        index = 0 if index + 1 == state[THREADS] else index + 1


def run_task() -> Routine:
    """What the launching thread does."""

    def routine(call: Any) -> None:
        state, threads, team = _words_at(call[abi.CALL_STATE]), call[abi.CALL_THREADS], call[abi.CALL_TEAM]
        task, addresses = call + abi.CALL_TASK, _address_of(call + abi.CALL_ADDRESSES)
        first, units = 0, task[abi.UNITS]
        # While another launch owns the workers, work alone, and ask for them again after each unit.
        while first < units and (threads == 1 or first + 1 == units or _exchange(state + OWNED, 1)):
            _run_unit(task, addresses, first)
            first += 1
        if first == units:
            return

        state[abi.TASK], state[abi.ADDRESSES], state[THREADS] = _address_of(task), addresses, threads
        for index in range(threads):
            thread = state + (WORKERS + index * LINE)
            thread[NEXT] = first + udivmod((units - first) * index, threads)[0]
            thread[END] = first + udivmod((units - first) * (index + 1), threads)[0]
        if team:
            state[abi.TEAM] = team
            _run_on_team(_words_at(team)[abi.TEAM_START], state[abi.TEAM_MEMBER], state)
            _exchange(state + OWNED, 0)
            return

        state[abi.SERIAL] += 1
        _exchange(state + POSTED, state[abi.SERIAL])
        for index in range(1, threads):
            thread = state + (WORKERS + index * LINE)
            if _atomic_load(thread + ASLEEP) and _exchange(thread + ASLEEP, 0):
                _wake(thread[WAKE_LOCK])
        _take_units(state, 0)
        _exchange(state + POSTED, 0)
        waited = 0
        while _atomic_load(state + ACTIVE):
            waited += 1
            if waited > SPINS:
                _yield()
        _exchange(state + OWNED, 0)

    return types.void(WORDS), routine


def team_member() -> Routine:
    """What each thread of an OpenMP team does. The team may have more threads than the task, or fewer."""

    def routine(state: Any) -> None:
        index = _thread_number(_words_at(state[abi.TEAM])[abi.TEAM_THREAD_NUMBER])
        if index < state[THREADS]:
            _take_units(state, index)

    return types.void(WORDS), routine


def worker_loop() -> Routine:
    """What each worker does until the pool is closed."""

    def routine(state: Any, index: int) -> None:
        thread, seen, idle = state + (WORKERS + index * LINE), 0, 0
        while not _atomic_load(state + abi.CLOSED):
            posted = _atomic_load(state + POSTED)
            if posted and posted != seen:
                seen = posted
                # Join first and check again after: a task stays valid while it is posted or any worker is active.
                _fetch_add(state + ACTIVE, 1)
                if _atomic_load(state + POSTED) == posted and index < state[THREADS]:
                    _take_units(state, index)
                    idle = 0
                _fetch_add(state + ACTIVE, -1)
            elif idle < IDLE_YIELDS:
                idle += 1
                _yield()
            else:
                _exchange(thread + ASLEEP, 1)
                # A launch that posted just now may have missed the flag, and then this worker must not sleep.
                # If it did clear the flag, it also releases the lock, which must be taken again.
                if _atomic_load(state + POSTED) == posted or not _exchange(thread + ASLEEP, 0):
                    _sleep_on(thread[WAKE_LOCK], 1)
                idle = 0

    return types.void(WORDS, types.int64), routine
