"""The parts of a run that /v1 and /v2 share: its query parameters, its metrics, and the headers of its reply."""

import random
from collections.abc import Mapping

import numpy as np

from normserve.api.http.replies import EncodedHeaders
from normserve.api.http.request import HttpRequest
from normserve.api.http.routing import parameter
from normserve.engine.lifecycle import RunOptions
from normserve.engine.requests.schema import DEVICE_PATTERN, parse_selector
from normserve.errors import Invalid
from normserve.runtime.devices.execution import Job

RUN_PARAMETERS = [
    parameter(
        "device", "query", "Run on this device instead of the plan's.", {"type": "string", "pattern": DEVICE_PATTERN}
    ),
    parameter("verify", "query", "Check the result against the float64 definition.", {"type": "boolean"}),
]
_FLAGS = {"true": True, "1": True, "false": False, "0": False}
_DEFAULTS = RunOptions()
TIMING_POSITION = 2
"""Where Server-Timing stands among the headers that `run` returns."""
_TIMING = b"queue;dur=%.3f, upload;dur=%.3f, kernel;dur=%.3f, download;dur=%.3f"


def run_options(request: HttpRequest, *others: str, strict: bool = True) -> RunOptions:
    """Read `?device=` and `?verify=`. If `strict`, a query parameter other than these and `others` is an error."""
    if not (query := request.query("device", "verify", *others, strict=strict)):
        return _DEFAULTS
    if (verify := _FLAGS.get(query.get("verify", "false").lower())) is None:
        raise Invalid.at("verify", "wrong_type", "verify must be true or false")
    return RunOptions(parse_selector(query["device"]) if "device" in query else None, verify)


def random_id() -> bytes:
    return b"%032x" % random.getrandbits(128)


def record(request: HttpRequest, device: str, nbytes: int, seconds: Mapping[str, float]) -> tuple[bytes, bytes]:
    """Record a run for the metrics and the log, and return its Server-Timing header."""
    request.device = device
    request.service.metrics.record_run(device, nbytes, seconds)
    queue, upload, kernel, download = seconds.values()
    return b"server-timing", _TIMING % (1e3 * queue, 1e3 * upload, 1e3 * kernel, 1e3 * download)


async def run(request: HttpRequest, job: Job, options: RunOptions) -> tuple[dict[str, np.ndarray], EncodedHeaders]:
    """Run the job and record it in the metrics. Return its outputs, and the reply headers that describe the run."""
    outcome = await request.engine.run(request.context, job, options)
    request.finished_run = (job, options, outcome.outputs) if request.keeps_body else None
    headers = [
        (b"normserve-device", outcome.device.encode()),
        (b"normserve-plan-digest", outcome.digest.encode()),
        record(request, outcome.device, job.schedule.upload_bytes, outcome.seconds),
    ]
    if outcome.max_error is not None:
        headers.append((b"normserve-max-error", (b"%.3g" % outcome.max_error).replace(b"inf", b"Infinity")))
        headers.append((b"normserve-within-tolerance", b"true" if outcome.within_tolerance else b"false"))
    return outcome.outputs, headers
