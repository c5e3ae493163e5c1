"""The model commands by name."""

from normserve.models.fold import FOLD
from normserve.models.job import Job

JOBS: dict[str, Job] = {job.name: job for job in (FOLD,)}
