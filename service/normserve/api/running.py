"""The way to a device, which /v1 and /v2 share."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from normserve.api.http.request import Call
from normserve.engine.requests.schema import Options, parse
from normserve.errors import Invalid
from normserve.graph import reference
from normserve.runtime.devices.execution import Job
from normserve.runtime.plan import Plan

_FLAGS = {"true": True, "1": True, "false": False, "0": False}


@dataclass(frozen=True)
class RunOptions:
    device: str | None = None
    verify: bool = False


def run_options(call: Call, *, strict: bool = True) -> RunOptions:
    if not (query := call.query("device", "verify", strict=strict)):
        return _PLAIN
    if (verify := _FLAGS.get(query.get("verify", "false").lower())) is None:
        raise Invalid.at("verify", "wrong_type", "verify must be true or false")
    return RunOptions(parse(Options, {"device": query["device"]}).device if "device" in query else None, verify)


_PLAIN = RunOptions()


async def prepare(call: Call, plan: Plan, inputs: Mapping[str, np.ndarray], options: RunOptions) -> Job:
    """Checks the inputs. The job's schedule then describes the outputs, before any work is done."""
    return Job(plan, await call.compute(lambda: plan.schedule(inputs, keep_all=options.verify), plan.weight), inputs)


async def run(call: Call, job: Job, options: RunOptions) -> tuple[dict[str, np.ndarray], dict[str, str]]:
    """The outputs, and the headers of a run's reply."""
    service, schedule = call.service, job.schedule
    result = await service.pool.run(options.device or job.plan.device, job, call.reservation)
    call.device = result.device
    service.metrics.ran(result.device, schedule.upload_bytes, result.seconds)
    headers = {
        "normserve-device": result.device,
        "normserve-plan-digest": job.plan.digest,
        "server-timing": ", ".join(f"{stage};dur={seconds * 1e3:.3f}" for stage, seconds in result.seconds.items()),
    }
    if options.verify:
        error, passed = await call.compute(
            lambda: reference.verify(schedule.asked, schedule.graph, result.values),
            schedule.upload_bytes,
            service.references,
        )
        headers["normserve-max-error"] = f"{error:.3g}".replace("inf", "Infinity")
        headers["normserve-within-tolerance"] = str(passed).lower()
    return {name: result.values[value] for name, value in schedule.graph.outputs.items()}, headers
