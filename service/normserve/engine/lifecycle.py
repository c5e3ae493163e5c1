"""The engine, which validates, configures, runs and compares. A single operator and a graph take the same steps."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial

import numpy as np

from normserve import backends, messages
from normserve.check.compare import compare
from normserve.engine.admission import Admission
from normserve.engine.context import Context
from normserve.engine.planning import Arrays, Planner, Proposal
from normserve.engine.requests.parsed import ParsedRequest
from normserve.engine.settings import VERSION, EngineSettings
from normserve.engine.threads import HostThreads
from normserve.errors import Invalid, Problem, TooLarge, Unavailable, Unsupported
from normserve.graph import reference
from normserve.runtime import estimates
from normserve.runtime.devices.caller_contexts import CallerContexts
from normserve.runtime.devices.execution import Job
from normserve.runtime.devices.pool import Caller, Pool
from normserve.runtime.devices.session import Result
from normserve.runtime.memory import Memory
from normserve.runtime.plan import Plan, PlanSummary
from normserve.runtime.registry import Registry
from normserve.runtime.shared_counters import SharedCounters
from normserve.runtime.store import open_store
from normserve.runtime.store.memory import MemoryStore

MAX_PAGE = 1000
"""The most plans in one page of a listing."""


@dataclass(frozen=True)
class RunOptions:
    device: str | None = None
    """A device selector to use in place of the plan's."""
    verify: bool = False


@dataclass
class RunOutcome:
    """The result of a run."""

    outputs: dict[str, np.ndarray]
    device: str
    digest: str
    seconds: Mapping[str, float]
    """The time spent in each stage: queue, upload, kernel and download."""
    max_error: float | None = None
    within_tolerance: bool | None = None
    """This and `max_error` are set only if the run was verified."""


class Engine:
    """Owns the memory budget, the plans and the devices.

    All its coroutines must run on one event loop. Any thread may use `planner` and `run_on_this_thread`.
    """

    def __init__(self, settings: EngineSettings, counters: SharedCounters | None = None) -> None:
        """`counters` is given when this engine is one of a server's several worker processes."""
        counters = counters or SharedCounters()
        self.settings, self.limits = settings, settings.tensor_limits()
        self.memory = Memory(settings.memory_budget, counters)
        self.registry = Registry(
            open_store(settings.store, read_only=settings.read_only, folder_seen=counters.store_folder_seen)
            if settings.store
            else MemoryStore(),
            self.memory,
            cache_bytes=settings.memory_budget // 4 // counters.workers,
            max_plans=settings.max_plans,
            read_only=settings.read_only,
            counters=counters,
            in_memory=not settings.store,
        )
        if settings.plans:
            self.registry.declared_plans_ready.clear()  # `startup.start` sets it
        threads_now = partial(counters.thread_share, settings.threads) if counters.workers > 1 else None
        self.pool = Pool(
            self.memory,
            threads=settings.threads,
            queue_bytes=settings.max_queue_bytes // counters.workers,
            enabled=settings.backends,
            discover=partial(backends.discover, threads_now=threads_now),
        )
        self.caller_contexts = CallerContexts(self.memory)
        self.planner = Planner(settings)
        self.threads = HostThreads()
        self.admission = Admission(self.memory)

    def close(self) -> None:
        self.threads.close()
        self.registry.close()
        self.caller_contexts.close()
        self.pool.close()

    def context(self, began: float | None = None) -> Context:
        return Context(self.memory, self.settings.request_seconds, began)

    async def validate(self, context: Context, proposal: Proposal) -> messages.Verdict:
        if not (plan := proposal.plan):
            return _rejection(proposal.problems)
        await self.pool.settled()
        devices = self.pool.support(plan, proposal.typical)
        try:
            self.memory.check_fits(proposal.smallest_run_bytes, "A run")
            self.pool.candidates(plan.device, plan, proposal.typical)
        except Unsupported as error:
            return _rejection(error.problems)
        except TooLarge as error:
            devices = [{**device, "supported": False, "reason": error.detail} for device in devices]
        except Unavailable:
            pass  # The request itself is valid. The list of devices shows which one is down.
        outputs = {name: tensor.to_json() for name, tensor in plan.graph.output_descriptors.items()}
        passes = await self.threads.compute(context, plan.describe_passes, plan.host_cost)
        return {"valid": True, "problems": [], "outputs": outputs, "devices": devices, **passes}

    async def compile(self, proposal: Proposal) -> Plan:
        """Checks that the plan fits the memory budget, compiles its kernels on a device, and returns it."""
        if not (plan := proposal.plan):
            raise Invalid.of(proposal.problems)
        self.memory.check_fits(proposal.smallest_run_bytes, "A run of this plan")
        await self.pool.prepare(plan.device, plan, proposal.typical)
        return plan

    async def configure(self, context: Context, proposal: Proposal) -> tuple[messages.PlanJson, bool]:
        """Compiles and stores the plan. Returns its description, and whether its name is new."""
        plan, options = await self.compile(proposal), proposal.options
        name, created = await self.registry.put(plan, options.name, replace=options.replace)
        return await self.describe(context, plan, name), created

    async def describe(self, context: Context, plan: Plan, name: str) -> messages.PlanJson:
        return await self.threads.compute(
            context, lambda: {**plan.describe(name), **plan.describe_passes()}, plan.host_cost
        )

    async def schedule(self, context: Context, plan: Plan, inputs: Arrays, options: RunOptions) -> Job:
        """Checks the inputs and makes a job.

        The job's schedule describes the outputs, so the caller can still refuse the request before anything runs.
        """
        work = partial(plan.schedule, inputs, keep_all=options.verify)
        return Job(plan, await self.threads.compute(context, work, plan.host_cost), inputs)

    async def run(self, context: Context, job: Job, options: RunOptions) -> RunOutcome:
        """Runs the job on a device. The run may overwrite any of the job's inputs that is writeable."""
        result = await self.pool.run(options.device or job.plan.device, job, context.reservation)
        if not options.verify:
            return _outcome(job, result, verify=False)
        verified = partial(_outcome, job, result, verify=True)
        return await self.threads.run_on(self.threads.references, context, verified, job.schedule.upload_bytes)

    def run_on_this_thread(self, context: Context, job: Job, options: RunOptions, caller: Caller) -> RunOutcome | None:
        """Like `run`, but without a trip to the event loop. It returns None if the job needs that trip."""
        result = self.pool.run_on_this_thread(options.device or job.plan.device, job, context.reservation, caller)
        return _outcome(job, result, verify=options.verify) if result else None

    async def compare(self, context: Context, parsed: ParsedRequest) -> messages.Comparison:
        graph, node = parsed.graph, parsed.graph.nodes[0]
        size = sum(graph.constants[value].size for value in node.streamed)
        context.reserve(estimates.comparison_bytes(size))
        tolerance, stop = parsed.options.tolerance, context.stop_if_late
        work = partial(compare, node.operator, graph.constants, graph.sources, parsed.caller_results, tolerance, stop)
        return await self.threads.run_on(self.threads.references, context, work, size)

    async def list_plans(self, limit: int, after: str = "") -> messages.Plans:
        """A page of plans, in the order of their ids."""
        names = [name for name in await self.registry.names() if name > after]
        items, damaged = await self.registry.page(names[:limit], PlanSummary.describe)
        return {"items": items, "next": names[limit - 1] if len(names) > limit else None, "damaged": damaged}

    async def plan_obstacles(self) -> dict[str, str | None]:
        """For each plan's id, the reason why it cannot run at the moment, or None if it can."""

        def obstacle(plan: PlanSummary, name: str) -> tuple[str, str | None]:
            return name, self.pool.why_unavailable(plan.device, plan)

        names, obstacles = await self.registry.names(), dict[str, str | None]()
        for at in range(0, len(names), MAX_PAGE):
            found, damaged = await self.registry.page(names[at : at + MAX_PAGE], obstacle)
            obstacles |= dict(found) | dict.fromkeys(damaged, "Its stored file is damaged")
        return dict(sorted(obstacles.items()))

    async def list_devices(self) -> messages.Devices:
        await self.pool.settled()
        return {"items": [device.describe() for device in self.pool.devices], "next": None, "absent": self.pool.absent}

    def info(self) -> messages.Info:
        settings = self.settings
        return {
            "name": "normserve",
            "version": VERSION,
            "read_only": settings.read_only,
            "threads": settings.threads,
            "limits": settings.limits(),
        }


def _rejection(problems: list[Problem]) -> messages.Verdict:
    return {"valid": False, "problems": problems, "outputs": {}, "devices": []}


def _outcome(job: Job, result: Result, *, verify: bool) -> RunOutcome:
    schedule = job.schedule
    outputs = {name: result.values[value] for name, value in schedule.graph.outputs.items()}
    outcome = RunOutcome(outputs, result.device, job.plan.digest, result.seconds)
    if verify:
        outcome.max_error, outcome.within_tolerance = reference.verify(schedule.asked, schedule.graph, result.values)
    return outcome
