"""The options of inspect and repair."""

from typing import Annotated

from normserve.models.job import JobOptions, RewriteOptions
from normserve.pipeline.options import Option


class InspectOptions(JobOptions):
    pass


class RepairOptions(RewriteOptions):
    all: Annotated[bool, Option("Rewrite every norm, including those that are safe on the samples.")] = False
    exclude: Annotated[list[str], Option("The name of a norm to leave as it is.", "NAME", repeatable=True)] = []
