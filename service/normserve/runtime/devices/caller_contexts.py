"""Sessions on the OpenCL contexts of an in-process caller, whose arrays can be used only in their own context."""

from collections.abc import Callable, Hashable
from contextlib import suppress

from normserve.backends.base import BackendAbsent, CompileError, Device, DeviceFault, Launch, OutOfDeviceMemory
from normserve.errors import Busy, NormserveError, Unavailable, Unsupported
from normserve.runtime.devices.session import Session
from normserve.runtime.executor import Executor
from normserve.runtime.memory import Memory
from normserve.runtime.schedule import Schedule

_MAX_CONTEXTS = 8
"""The most sessions to keep, since each keeps its context alive. Beyond this, the oldest session is closed."""


def as_error(failure: Exception) -> NormserveError:
    """Converts a device's failure into an error for the caller.

    The job cannot be retried on another device, because the caller's arrays are on this one.
    """
    if isinstance(failure, CompileError):
        return Unsupported.at("device", "unsupported", f"The array's device cannot run this: {failure}")
    if isinstance(failure, OutOfDeviceMemory):
        return Busy(f"The array's device is out of memory: {failure}")
    return Unavailable.at("device", "device_down", f"The array's device failed: {failure}")


class CallerContexts:
    """The sessions on callers' contexts. As on any device, each program is tested on known answers before its first
    use.

    Those tests run on the session's own command queue, and never wait for the caller's queue. Only the event loop may
    call `launches`.
    """

    def __init__(self, memory: Memory) -> None:
        self._memory = memory
        self.sessions: dict[Hashable, Session] = {}
        self._opener = Executor("caller-contexts", 1)

    async def launches(
        self, key: Hashable, open_device: Callable[[], Device], schedule: Schedule
    ) -> tuple[Session, list[Launch]]:
        """Compiles the schedule in the context that `key` names. `open_device` is called if it has no session yet."""
        try:
            session = await self._opener.run(lambda: self._session(key, open_device))
            if reason := next(filter(None, (session.why_cannot_run(step.kernel) for step in schedule.steps)), None):
                raise CompileError(reason)
            return session, await session.compiler.run(lambda: session.compile(schedule))
        except (BackendAbsent, CompileError, DeviceFault, OutOfDeviceMemory) as failure:
            raise as_error(failure) from None

    def _session(self, key: Hashable, open_device: Callable[[], Device]) -> Session:
        if (session := self.sessions.get(key)) is None or session.ended.is_set():
            self._close(key)
            session = self.sessions[key] = Session("opencl", open_device(), self._memory)
            if len(self.sessions) > _MAX_CONTEXTS:
                self._close(next(iter(self.sessions)))
        return session

    def _close(self, key: Hashable) -> None:
        if session := self.sessions.pop(key, None):
            session.end("its session was closed")
            with suppress(DeviceFault):
                session.device.close()

    def close(self) -> None:
        self._opener.close(lambda: Unavailable("This client is closed"))
        for key in list(self.sessions):
            self._close(key)
