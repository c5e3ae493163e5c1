"""Another library's OpenMP threads, which can run a launch's units in place of our own workers."""

import ctypes
import os
import sys
import threading
import time
from ctypes import c_uint, c_void_p
from functools import partial
from pathlib import Path

_TRUSTED_SECONDS = 0.0005
"""For this long, threads that were seen to spin are not looked at again. A look takes as long as a small launch."""
_PAUSE_SOFT = 1  # omp_pause_soft
_FORKED_WITHOUT_EXEC = 0x40  # PF_FORKNOEXEC, among the flags in /proc/self/stat
_Member = ctypes.CFUNCTYPE(None, c_void_p)


class Team:
    """The threads of one OpenMP runtime. `address` is what `HostLaunch.at` takes as its `team`."""

    def __init__(self, runtime: ctypes.CDLL) -> None:
        self._runtime = runtime
        self._start = ctypes.CFUNCTYPE(None, _Member, c_void_p, c_uint, c_uint)(("GOMP_parallel", runtime))
        self._functions = (c_void_p * 2)(*(ctypes.cast(f, c_void_p) for f in (self._start, runtime.omp_get_thread_num)))
        self.address = ctypes.addressof(self._functions)
        self._clock: int | None = None
        """The processor-time clock of one of the threads that help the main thread."""
        self._can_watch = sys.platform == "linux" and hasattr(runtime, "omp_pause_resource_all") and not _was_forked()
        self._main_thread = threading.main_thread().ident
        self._pauses_at_fork, self._spinning_until = False, 0.0
        if self._can_watch:
            os.register_at_fork(after_in_child=partial(setattr, self, "_can_watch", False))

    def is_spinning(self) -> bool | None:
        """Whether the caller's team is on the processors right now, or None if that is not known.

        Each calling thread has a team of its own. Only the main thread's is watched, since watching a team starts it.
        """
        if not self._can_watch or threading.get_ident() != self._main_thread:
            return None
        if (now := time.perf_counter()) < self._spinning_until:
            return True
        if self._clock is None:
            self._find_a_clock()
            return False
        try:
            if time.clock_gettime_ns(self._clock) != time.clock_gettime_ns(self._clock):
                self._spinning_until = now + _TRUSTED_SECONDS
        except OSError:  # That thread has ended.
            self._clock = None
        return now < self._spinning_until

    def _find_a_clock(self) -> None:
        """Runs the team once, to learn which threads it has. That starts them, if their own library has not yet."""
        if not self._pauses_at_fork:
            # A forked child would wait for ever for threads that it did not inherit, so they are ended before a fork.
            os.register_at_fork(before=partial(self._runtime.omp_pause_resource_all, _PAUSE_SOFT))
            self._pauses_at_fork = True
        members: dict[int, int] = {}
        number = self._runtime.omp_get_thread_num
        self._start(_Member(lambda _: members.update({number(): threading.get_ident()})), None, 0, 0)
        if 1 in members:
            self._clock = time.pthread_getcpuclockid(members[1])
        else:  # Something limits the team to one thread.
            self._can_watch = False


_teams: dict[str, Team | None] = {}
"""A team is never freed, because launches hold its bare address."""


def team_of(library: str) -> Team | None:
    """The team of the OpenMP runtime that a loaded shared library uses, if it uses one with GCC's interface."""
    if library not in _teams:
        try:
            _teams.setdefault(library, Team(ctypes.CDLL(library)))
        except (OSError, AttributeError):
            _teams.setdefault(library, None)
    return _teams[library]


def _was_forked() -> bool:
    """If so, the runtime may believe that it has threads which stayed behind in the parent."""
    flags = Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[6]
    return bool(int(flags) & _FORKED_WITHOUT_EXEC)
