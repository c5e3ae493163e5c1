"""Keeps one device in service: opens it, runs its self-test, watches for hangs, and reopens it after a fault."""

import logging
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from normserve import messages
from normserve.backends.base import Adapter, CompileError
from normserve.runtime.devices.costs import Costs
from normserve.runtime.devices.self_test import check_answers, measure_least_cost
from normserve.runtime.devices.session import Session
from normserve.runtime.memory import Memory
from normserve.runtime.plan import PlanSummary
from normserve.runtime.schedule import Schedule

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Timeouts:
    """Time limits for a device, in seconds."""

    job: float = 10
    """A job counts as hung after this long, plus the time that its work would take on a very slow device."""
    compile: float = 120
    first_retry: float = 0.5
    """The pause before a device that is down is opened again. It doubles with each failure."""
    longest_retry: float = 60


class ManagedDevice:
    """A device with its watchdog thread. `session` is None while the device is starting or down."""

    def __init__(self, name: str, adapter: Adapter, memory: Memory, timeouts: Timeouts) -> None:
        self.name, self.adapter = name, adapter
        self.backend = name.partition(":")[0]
        self._last_fault = ""
        self.faults = 0
        self.costs = Costs()
        self.settled = threading.Event()
        """Set once the first opening has succeeded or failed."""
        self._session: Session | None = None
        self._memory, self._timeouts = memory, timeouts
        self._closing = threading.Event()
        self._watchdog = _start(self._keep_in_service, f"{name}-watchdog")

    @property
    def session(self) -> Session | None:
        session = self._session
        return session if session and not session.ended.is_set() else None

    @property
    def state(self) -> messages.DeviceState:
        return "ready" if self.session else "down" if self.settled.is_set() else "starting"

    @property
    def last_fault(self) -> str:
        return (self._session.fault if self._session else "") or self._last_fault

    def why_cannot_run(self, plan: PlanSummary, schedule: Schedule | None) -> str | None:
        """Why the device cannot run the plan, or None. With no schedule, only the plan's dtypes are checked."""
        if (session := self.session) is None:
            return f"it is {self.state}" + (f": {self.last_fault}" if self.last_fault else "")
        if schedule and schedule in session.schedule_launches:
            return None
        kernels = [*plan.dtype_kernels, *(step.kernel for step in schedule.steps)] if schedule else plan.dtype_kernels
        return next(filter(None, map(session.why_cannot_run, kernels)), None)

    def describe(self) -> messages.DeviceJson:
        session = self.session
        return {
            "id": self.name,
            "backend": self.backend,
            "name": self.adapter.name,
            "state": self.state,
            "reason": None if session else self.last_fault or None,
            "emulated": self.adapter.emulated,
            "jobs": session.runner.jobs if session else 0,
            "faults": self.faults,
            "details": dict(self.adapter.details),
        }

    def close(self) -> None:
        self._closing.set()
        if session := self._session:
            session.end("the server is stopping")

    def join(self, seconds: float) -> bool:
        """Waits up to `seconds` for the device to close, and returns whether it did."""
        self._watchdog.join(seconds)
        return not self._watchdog.is_alive()

    def _keep_in_service(self) -> None:
        delay = self._timeouts.first_retry
        while not self._closing.is_set():
            began, session = time.monotonic(), None
            try:
                session = Session(self.name, self.adapter.open(), self._memory)
                self._serve(session)
                self._last_fault = session.fault
            except Exception as error:
                self._last_fault = str(error) or repr(error)
            self.settled.set()
            closer = _start(partial(_close, session), f"{self.name}-close")
            if self._closing.is_set():
                closer.join()
                return
            self.faults += 1
            if time.monotonic() - began > self._timeouts.longest_retry:
                delay = self._timeouts.first_retry
            log.error("%s is down, and is tried again in %g s: %s", self.name, delay, self._last_fault)
            self._closing.wait(delay)
            delay = min(2 * delay, self._timeouts.longest_retry)

    def _serve(self, session: Session) -> None:
        """Runs the self-test, then watches for hung jobs. Returns when the session has ended."""

        def self_test() -> None:
            try:
                check_answers(session)
                if not self.adapter.emulated:
                    # If this fails, `auto` assumes a cost of 0 and learns the real cost from its jobs.
                    with suppress(CompileError):
                        self.costs = Costs(*measure_least_cost(session))
            except Exception as error:
                session.end(str(error) or repr(error))
                return
            if session.ended.is_set():  # The watchdog gave this session up as hung, and a newer one may be serving.
                return
            self._session = session
            self.settled.set()
            log.info("%s is ready: %s", self.name, self.adapter.name)

        session.compiler.submit(self_test, timeout=self._timeouts.compile)
        while not session.ended.wait(min(0.25, self._timeouts.job / 4)):
            is_serving = self._session is session
            if self._closing.is_set():
                session.end("the server is stopping")
            elif session.runner.overdue() or session.compiler.overdue():
                session.end("it hung")
            # Sleep only once the session is serving. Before that, `close` cannot reach the session to end the wait.
            elif is_serving:
                session.wait_while_idle()


def _close(session: Session | None) -> None:
    if session:
        with suppress(Exception):  # the device has already failed, or the server is stopping
            session.device.close()


def _start(work: Callable[[], None], name: str) -> threading.Thread:
    thread = threading.Thread(target=work, name=name, daemon=True)
    thread.start()
    return thread
