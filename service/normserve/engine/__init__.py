"""Validates, configures, runs and compares on arrays. /v1, /v2 and the in-process client all call this package."""
