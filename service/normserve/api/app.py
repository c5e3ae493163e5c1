"""The application, put together."""

from functools import cache
from importlib.resources import files

import orjson
from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.middleware.asyncexitstack import AsyncExitStackMiddleware
from fastapi.responses import HTMLResponse, RedirectResponse
from fastapi_offline import FastAPIOffline
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.middleware.exceptions import ExceptionMiddleware
from starlette.types import ASGIApp

from normserve.api import probes
from normserve.api.docs import openapi
from normserve.api.http.gateway import Gateway
from normserve.api.http.replies import JSON, Reply, error_reply
from normserve.api.service import Service
from normserve.api.v1 import models
from normserve.api.v1 import routes as v1
from normserve.api.v2 import routes as v2
from normserve.errors import Invalid, NormserveError, Problem, quoted
from normserve.operators import OPERATORS
from normserve.suggestions import suggestion

_ROUTES = (v1.routes, models.routes, v2.routes, probes.routes)


async def _no_route(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    path, detail = request.scope["path"], error.detail
    if error.status_code == 405:
        detail = f"{quoted(path, 200)} does not take {quoted(request.method)}; use {(error.headers or {}).get('Allow')}"
    elif error.status_code == 404:
        name = path.removeprefix("/v1/operators/").partition("/")[0]
        if name and name not in OPERATORS:
            detail = f"There is no operator {quoted(name)}{suggestion(name, OPERATORS) or '; /v1/operators lists them'}"
        else:
            detail = f"There is no route {quoted(path, 200)}; /docs lists them"
    return error_reply(NormserveError(detail), path, error.status_code, error.headers)


async def _bad_parameter(request: Request, error: Exception) -> Response:
    assert isinstance(error, RequestValidationError)
    fields = ((str(detail["loc"][-1]), detail["msg"]) for detail in error.errors())
    return error_reply(
        Invalid.of(Problem("wrong_type", name, f"{name}: {text}") for name, text in fields), request.url.path
    )


def _add_docs(app: FastAPI, service: Service) -> None:
    @cache
    def document() -> bytes:
        return orjson.dumps(openapi.build(app, keys=bool(service.settings.api_keys)))

    async def schema(request: Request) -> Response:
        return Reply([await service.light.run(document)], JSON)

    async def page(request: Request) -> Response:
        return HTMLResponse(files(__package__).joinpath("docs/page.html").read_bytes())

    async def home(request: Request) -> Response:
        return RedirectResponse("docs")

    app.router.routes = [route for route in app.router.routes if getattr(route, "path", "") != app.openapi_url]
    for path, endpoint in (("/openapi.json", schema), ("/docs", page), ("/", home)):
        app.add_api_route(path, endpoint, include_in_schema=False)


def create_app(service: Service) -> ASGIApp:
    app = FastAPIOffline(docs_url=None, redoc_url=None, redirect_slashes=False)
    for routes in _ROUTES:
        app.include_router(routes.router)
    app.include_router(v2.shared_memory_routes.router, include_in_schema=service.settings.shared_memory)
    _add_docs(app, service)
    # FastAPI's outermost layer would answer our errors with a 500 before the gateway saw them.
    handlers = {HTTPException: _no_route, RequestValidationError: _bad_parameter}
    app.middleware_stack = ExceptionMiddleware(AsyncExitStackMiddleware(app.router), handlers)
    gateway = Gateway(service, app, [route for routes in _ROUTES for route in routes.direct])
    if origins := service.settings.allowed_origins:
        return CORSMiddleware(gateway, origins, allow_methods=["*"], allow_headers=["*"], expose_headers=["*"])
    return gateway
