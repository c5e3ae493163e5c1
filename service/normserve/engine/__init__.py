"""Validate, configure, run and compare on arrays. Every way in (/v1, /v2, the in-process client) calls this."""
