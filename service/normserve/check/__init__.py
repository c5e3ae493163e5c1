"""Tests a normalization kernel that somebody else wrote. docs/check.md is the manual."""

from normserve.check.job import check
from normserve.check.report import Report

__all__ = ["Report", "check"]
