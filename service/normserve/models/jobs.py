"""The model commands by name."""

from normserve.models.float16 import INSPECT, REPAIR
from normserve.models.fold import FOLD
from normserve.models.job import Job

JOBS: dict[str, Job] = {job.name: job for job in (FOLD, INSPECT, REPAIR)}
