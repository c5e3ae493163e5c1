"""Assembles the ASGI application from the routes, the docs page and the gateway."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing
from functools import partial

from fastapi import FastAPI, Request, Response
from fastapi.middleware.asyncexitstack import AsyncExitStackMiddleware
from fastapi_offline import FastAPIOffline
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.middleware.exceptions import ExceptionMiddleware
from starlette.types import ASGIApp

from normserve.api import probes
from normserve.api.docs.routes import add_docs
from normserve.api.http.gateway import Gateway
from normserve.api.http.replies import error_reply
from normserve.api.repeats import Repeats
from normserve.api.service import Service
from normserve.api.settings import Settings
from normserve.api.v1 import about, check, models, operators, plans
from normserve.api.v2 import routes as v2
from normserve.engine.requests.schema import no_such_operator
from normserve.errors import NormserveError, quoted
from normserve.operators import OPERATORS

_ROUTES = (operators.routes, check.routes, plans.routes, about.routes, models.routes, v2.routes, probes.routes)
_ALL_ROUTES = (*_ROUTES, v2.shared_memory_routes)


def _allowed_methods(path: str, found: str) -> str:
    """The value of a 405 reply's Allow header.

    `found` is Starlette's value, which lists the methods of only the first route that matches the path.
    """
    methods = {*found.split(", "), *(method for routes in _ALL_ROUTES for method in routes.methods(path))} - {""}
    return ", ".join(sorted(methods | {"HEAD"} if "GET" in methods else methods))


async def _no_route(request: Request, error: Exception) -> Response:
    """Answer Starlette's 404 and 405 in our error format, with a hint at what the caller may have meant."""
    assert isinstance(error, HTTPException)
    path, detail, headers = request.scope["path"], error.detail, dict(error.headers or {})
    if error.status_code == 405:
        headers["Allow"] = _allowed_methods(path, headers.get("Allow", "GET"))
        detail = f"{quoted(path, 200)} does not take {quoted(request.method)}; use {headers['Allow']}"
    elif error.status_code == 404:
        name = path.removeprefix("/v1/operators/").partition("/")[0]
        is_operator = name and name not in OPERATORS
        detail = (
            no_such_operator(name).detail if is_operator else f"There is no route {quoted(path, 200)}; /docs lists them"
        )
    return error_reply(NormserveError(detail), path, error.status_code, headers)


def create_app(service: Service | None = None) -> ASGIApp:
    """Build the application, for our own server or for any other ASGI server.

    Without `service`, the settings come from the NORMSERVE_* variables, as in `uvicorn --factory
    normserve.api.app:create_app`.
    """
    service = service or Service(Settings())

    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        with closing(service.engine):
            async with service.running() as start:
                await start
                yield

    app = FastAPIOffline(docs_url=None, redoc_url=None, redirect_slashes=False, lifespan=lifespan)
    for routes in _ROUTES:
        app.include_router(routes.router)
    app.include_router(v2.shared_memory_routes.router, include_in_schema=service.settings.shared_memory)
    add_docs(app, service)
    # Leave out FastAPI's outermost middleware, which would turn our errors into a 500 before the gateway saw them.
    app.middleware_stack = ExceptionMiddleware(AsyncExitStackMiddleware(app.router), {HTTPException: _no_route})
    answer, direct = Repeats().answer, [route for routes in _ROUTES for route in routes.direct]
    gateway = Gateway(service, app, [(pattern, path, partial(answer, handler)) for pattern, path, handler in direct])
    if origins := service.settings.allowed_origins:
        return CORSMiddleware(gateway, origins, allow_methods=["*"], allow_headers=["*"], expose_headers=["*"])
    return gateway
