"""Runs a job again on new data, without repeating the checks and choices that were made for it."""

from dataclasses import dataclass
from time import perf_counter
from typing import Self

import numpy as np

from normserve.backends.base import HostLaunch
from normserve.engine.lifecycle import Engine, RunOptions
from normserve.runtime.devices.execution import Job
from normserve.runtime.devices.pool import INLINE_WORK
from normserve.runtime.devices.session import Session
from normserve.runtime.memory import Reservation
from normserve.tensors import address_of


@dataclass(frozen=True, slots=True)
class Replay:
    """A run of one CPU kernel that is quick enough for the event loop. Its inputs are at fixed offsets in one buffer.

    It does not keep its plan alive. The caller of `run` must hold that plan, and check that `session` has not ended.
    """

    session: Session
    launch: HostLaunch
    input_offsets: tuple[int, ...]
    """The byte offset of each input in the buffer, in the kernel's order."""
    table: tuple[int, ...]
    """The address of the plan's coefficients, if the kernel has any."""
    outputs: tuple[tuple[str, int | None, int], ...]
    """For each output, in the kernel's order: its name, the offset of the input that it overwrites, and its size.

    The offset is None if the output needs a buffer of its own.
    """
    scratch_bytes: int
    """The memory that the run reserves in addition to the buffer."""
    upload_bytes: int
    """The total size of the inputs."""

    @classmethod
    def of(cls, engine: Engine, job: Job, options: RunOptions, offsets: dict[str, int]) -> Self | None:
        """Makes a Replay from a job that has run, or returns None if the job cannot be replayed.

        `offsets` gives the position of each of the job's inputs in their buffer.
        """
        schedule = job.schedule
        if options.verify or schedule.work > INLINE_WORK or not schedule.is_one_kernel:
            return None
        launches = engine.pool.settled_host_launches(options.device or job.plan.device, job)
        sessions = (device.session for device in engine.pool.devices)
        if not launches or not (session := next((each for each in sessions if each and each.device.is_host), None)):
            return None
        (step,), names = schedule.steps, {value: name for name, value in schedule.graph.outputs.items()}
        coefficients = job.plan.constant_coefficients[step.node.name]
        return cls(
            session,
            launches[0],
            tuple(offsets[name] for name in step.node.streamed),
            () if coefficients is None else (address_of(coefficients),),
            tuple((names[value], offsets[source] if source else None, size) for value, size, source in step.outputs),
            schedule.scratch_bytes,
            schedule.upload_bytes,
        )

    def run(self, buffer: np.ndarray, reservation: Reservation) -> tuple[dict[str, np.ndarray], dict[str, float]]:
        """Return each output's bytes by name, and the seconds that each stage took."""
        if self.scratch_bytes:
            reservation.grow(self.scratch_bytes, leased=True)
        start, base, results = perf_counter(), address_of(buffer), {}
        addresses = [*map(base.__add__, self.input_offsets), *self.table]
        for name, offset, nbytes in self.outputs:
            if offset is None:
                results[name] = result = reservation.memory.lease(nbytes)
                addresses.append(address_of(result))
            else:
                results[name] = buffer[offset : offset + nbytes]
                addresses.append(base + offset)
        self.launch.at(0, *addresses)
        return results, {"queue": 0.0, "upload": 0.0, "kernel": perf_counter() - start, "download": 0.0}
