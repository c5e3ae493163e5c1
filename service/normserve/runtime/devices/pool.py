"""Every device that was found, and the choice of one for each job. Its coroutines run on one event loop."""

import asyncio
import logging
import threading
import time
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from typing import Any

from normserve import backends
from normserve.backends.base import Adapter, BackendAbsent, DeviceFault, Launch, OutOfDeviceMemory
from normserve.errors import Busy, Unavailable, Unsupported
from normserve.runtime.devices.execution import Job
from normserve.runtime.devices.managed import Member, Patience
from normserve.runtime.devices.session import Result, Session
from normserve.runtime.memory import Memory, Reservation, mebibytes
from normserve.runtime.plan import Plan
from normserve.runtime.schedule import Schedule

log = logging.getLogger(__name__)

INLINE_WORK = 2**20
"""A CPU job of up to this much work takes about as long as handing it to a thread and back."""
_SLOWEST_WORK_PER_SECOND = 20e6
_JOB_BYTES = 2**16
"""What a job counts for in a queue beside its data, so that tiny ones are bounded too."""
_DISCOVERY_SECONDS = 10
_START_SECONDS = 25


class Pool:
    def __init__(
        self,
        memory: Memory,
        *,
        threads: int,
        queue_bytes: int,
        enabled: Sequence[str] = backends.BACKENDS,
        patience: Patience = Patience(),  # noqa: B008
        discover: Callable[[str, int], list[Adapter]] = backends.discover,
    ) -> None:
        self.absent = {name: "it is turned off by --backends" for name in backends.BACKENDS if name not in enabled}
        """Why each back end that has no device has none."""
        self.members: list[Member] = []
        self._memory, self._queue_bytes, self._patience = memory, queue_bytes, patience
        self._searching = [name for name in backends.BACKENDS if name in enabled]
        self._started = time.monotonic()
        self._closed = False
        threading.Thread(target=self._search, args=(discover, threads), name="discovery", daemon=True).start()

    def _search(self, discover: Callable[[str, int], list[Adapter]], threads: int) -> None:
        for backend in list(self._searching):
            try:
                adapters = [] if self._closed else discover(backend, threads)
            except Exception as error:
                self.absent[backend] = str(error) if isinstance(error, BackendAbsent) else repr(error)
                log.info("%s is absent: %s", backend, self.absent[backend])
            else:
                found = [Member(f"{backend}:{n}", a, self._memory, self._patience) for n, a in enumerate(adapters)]
                self.members = [*self.members, *found]
            self._searching.remove(backend)
        if self._closed:
            self.close(0)

    @property
    def ready(self) -> bool:
        """Whether `auto` can run a job. A GPU may still be starting; a job that names it waits."""
        searched = not self._searching or time.monotonic() - self._started > _DISCOVERY_SECONDS
        hosts = [member for member in self.members if member.backend == "cpu"] or self.members
        return searched and any(m.settled.is_set() for m in hosts) and any(m.session for m in self.members)

    def close(self, seconds: float = 2) -> bool:
        """Whether every device closed in time."""
        self._closed = True
        for member in self.members:
            member.close()
        deadline = time.monotonic() + seconds
        return all([member.join(max(0, deadline - time.monotonic())) for member in self.members])  # noqa: C419

    def _named(self, word: str) -> list[Member]:
        return [member for member in self.members if word in ("auto", member.backend, member.name)]

    async def settled(self, word: str | None = None) -> None:
        """Wait while what `word` names is starting; with none, while any device is, but not for one that hangs."""

        def starting() -> bool:
            if word is None and time.monotonic() - self._started > _START_SECONDS:
                return False
            if word == "auto" and self.members and self.members[0].backend == "cpu":
                return not self.members[0].settled.is_set()
            searching = self._searching if word in (None, "auto") else word.partition(":")[0] in self._searching
            return bool(searching) or not all(member.settled.is_set() for member in self._named(word or "auto"))

        while starting():
            await asyncio.sleep(0.02)

    def support(self, plan: Plan, schedule: Schedule | None) -> list[dict[str, Any]]:
        obstacles = {member.name: member.obstacle(plan, schedule) for member in self.members}
        return [{"id": name, "supported": reason is None, "reason": reason} for name, reason in obstacles.items()]

    def candidates(
        self, word: str, plan: Plan, schedule: Schedule | None, tried: Collection[Member] = ()
    ) -> list[Member]:
        """The devices that `word` names and that can run this. An emulated one is a last resort."""
        named = self._named(word)
        if not named:
            have = ", ".join(member.name for member in self.members) or "none"
            reason = self.absent.get(word.partition(":")[0], "there is no such device")
            raise Unavailable.at(
                "device", "device_absent", f"{word} is absent: {reason.rstrip('.')}. Devices here: {have}"
            )
        up = [member for member in named if member.session and member not in tried]
        obstacles = {member: member.obstacle(plan, schedule) for member in up}
        if able := [member for member in up if obstacles[member] is None]:
            return [member for member in able if not member.adapter.emulated] or able
        if down := [member for member in named if member not in up or not member.session]:
            reasons = "; ".join(f"{member.name} is down: {member.trouble}" for member in down)
            raise Unavailable.at("device", "device_down", f"{reasons}. It is tried again by itself")
        reasons = "; ".join(f"{member.name} cannot run this: {reason}" for member, reason in obstacles.items())
        raise Unsupported.at("device", "unsupported", reasons)

    async def prepare(self, word: str, plan: Plan, schedule: Schedule | None) -> None:
        """Compile on the device that would be chosen, so that the first run need not."""
        await self.settled(word)
        member = self.candidates(word, plan, schedule)[0]
        if schedule and (session := member.session):
            try:
                await self._launches(session, schedule)
            except (DeviceFault, OutOfDeviceMemory) as fault:
                if word != "auto":
                    raise Unavailable.at("device", "device_down", f"{member.name} failed: {fault}") from None

    async def _launches(self, session: Session, schedule: Schedule) -> list[Launch]:
        launches = session.compiled(schedule)
        if launches is None:
            patience = self._patience.compile + len(schedule.steps)
            launches = await session.compiler.run(lambda: session.compile(schedule), timeout=patience)
        return launches

    def _first_is_unbeatable(self, job: Job) -> bool:
        """Whether it would be done before another had begun. Weighing them all takes as long as a tiny job."""
        if not self.members or (first := self.members[0]).adapter.emulated or first.obstacle(job.plan, job.schedule):
            return False
        floors = [other.costs.fixed for other in self.members[1:] if not other.adapter.emulated]
        return not floors or first.backlog + first.costs.estimate(job.schedule) <= min(floors)

    def _choose(self, word: str, job: Job, tried: Collection[Member]) -> Member:
        if word == "auto" and not tried and self._first_is_unbeatable(job):
            return self.members[0]
        members = self.candidates(word, job.plan, job.schedule, tried)
        if len(members) == 1:
            return members[0]
        if word != "auto":
            return min(members, key=lambda member: member.session.runner.nbytes if member.session else 0)
        best = min(members, key=lambda member: member.backlog + member.costs.estimate(job.schedule))
        if best is not members[0] and (session := best.session) and session.compiled(job.schedule) is None:
            # No request waits for a compile that only a guess asks for.
            if not session.compiler.jobs:
                with suppress(DeviceFault):
                    session.compiler.submit(lambda: session.compile(job.schedule), timeout=self._patience.compile)
            return members[0]
        return best

    async def run(self, word: str, job: Job, reservation: Reservation) -> Result:
        """Run where `word` says. After a fault the job moves to another device that the word covers, if it can."""
        await self.settled(word)
        tried: list[Member] = []
        short_of_memory = ""
        while True:
            try:
                member = self._choose(word, job, tried)
            except Unavailable:
                if short_of_memory:
                    raise Busy(f"{short_of_memory} is out of memory just now; try again, or split the batch") from None
                raise
            tried.append(member)
            try:
                return await self._run_on(member, job, reservation)
            except OutOfDeviceMemory:
                short_of_memory, failure = member.name, "it is out of memory"
            except DeviceFault as fault:
                failure = str(fault)
            if job.spoiled:
                raise Unavailable.at(
                    "device", "device_down", f"{member.name} failed: {failure}. Send the request again"
                )

    async def _run_on(self, member: Member, job: Job, reservation: Reservation) -> Result:
        if (session := member.session) is None:
            raise DeviceFault(member.trouble)
        schedule = job.schedule
        moved = schedule.upload_bytes + schedule.download_bytes
        if session.shares_memory:
            needed = schedule.scratch_bytes
        else:
            needed = moved + schedule.scratch_bytes if member.adapter.emulated else schedule.download_bytes
        reservation.grow(needed + schedule.host_bytes, leased=not schedule.host_bytes)
        queued = time.perf_counter()
        estimate = member.costs.estimate(schedule) / session.device.workers
        member.backlog += estimate
        try:
            launches = await self._launches(session, schedule)
            if session.shares_memory and schedule.work <= INLINE_WORK and len(launches) <= 16:
                result = session.run(job, launches)
            else:
                result = await self._enqueue(session, job, launches, reservation)
        except (DeviceFault, OutOfDeviceMemory):
            reservation.shrink(needed + schedule.host_bytes)
            raise
        finally:
            member.backlog = max(0.0, member.backlog - estimate)
        seconds = sum(result.seconds.values())
        member.costs.record(schedule, seconds)
        result.seconds["queue"] = max(0.0, time.perf_counter() - queued - seconds)
        return result

    async def _enqueue(self, session: Session, job: Job, launches: list[Launch], reservation: Reservation) -> Result:
        def work() -> Result:
            with reservation:  # the request may end first
                return session.run(job, launches)

        nbytes = job.schedule.upload_bytes + _JOB_BYTES
        # A small job may pass the bound by a sixteenth, so that large ones cannot keep it out.
        bound = self._queue_bytes + (self._queue_bytes // 16 if nbytes <= 2**20 else 0)
        if session.runner.jobs and session.runner.nbytes + nbytes > bound:
            raise Busy(f"{session.name}'s queue of {mebibytes(self._queue_bytes)} is full just now; try again shortly")
        patience = self._patience.job + job.schedule.work / _SLOWEST_WORK_PER_SECOND
        return await session.runner.run(work, nbytes, patience)
