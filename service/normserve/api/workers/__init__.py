"""One server made of several processes: a supervisor that owns the port, and workers that answer requests.

uvicorn's supervisor lets its workers race to accept, which leaves keep-alive connections piled on one of them. It also
gives them no way to share anything, and they outlive it if it is killed.
"""
