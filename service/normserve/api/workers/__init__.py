"""Runs one server as several processes: a supervisor that owns the port, and workers that answer requests.

We do not use uvicorn's supervisor. Its workers race to accept connections, so keep-alive connections pile up on one of
them. They also cannot share state, and they keep running if the supervisor is killed.
"""
