"""The HTTP service, which turns requests into calls of the engine.

`app.py` assembles the ASGI application from the routes in `v1/`, `v2/` and `docs/`. `server.py` runs it in one process,
and `workers/` in several. `http/` holds the protocol code that all routes share.
"""
