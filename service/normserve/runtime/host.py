"""Finds how many processors and how much memory this process may use. Numba and `os.cpu_count` ignore cgroups."""

import math
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath


def _limits(root: Path, controller: str, *files: str) -> Iterator[list[int]]:
    """Yields the numbers in `files`, for this process's cgroup and for each of its ancestors that sets a limit."""
    with suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if controller in controllers.split(","):
                group = PurePosixPath(path).relative_to("/")
                for folder in (group, *group.parents):
                    with suppress(OSError, ValueError):  # The word "max" means that there is no limit.
                        base = root / "sys/fs/cgroup" / controller / folder
                        numbers = [int(word) for name in files for word in (base / name).read_text().split()]
                        if numbers[0] > 0:
                            yield numbers


def usable_processors(root: Path = Path("/")) -> int:
    """The number of processors in the CPU affinity, or the cgroup's quota if that is less.

    A fractional quota is rounded down, because threads beyond the quota would be throttled in the middle of a job.
    """
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    quotas = [*_limits(root, "", "cpu.max"), *_limits(root, "cpu", "cpu.cfs_quota_us", "cpu.cfs_period_us")]
    return max(1, min([allowed, *(quota // period for quota, period in quotas)]))


def memory_limit(root: Path = Path("/")) -> float:
    """The cgroup's memory limit in bytes, or the machine's memory if that is less."""
    limits = [*_limits(root, "", "memory.max"), *_limits(root, "memory", "memory.limit_in_bytes")]
    with suppress(OSError):
        if total := re.search(r"MemTotal:\s*(\d+) kB", (root / "proc/meminfo").read_text()):
            limits.append([int(total[1]) * 1024])
    return min((limit for (limit,) in limits), default=math.inf)
