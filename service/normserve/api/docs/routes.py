"""Serves the docs page, its script and style sheet, and the OpenAPI document."""

from functools import cache
from importlib.resources import files

import orjson
from fastapi import FastAPI, Request, Response
from fastapi.responses import HTMLResponse, RedirectResponse

from normserve.api.docs import openapi
from normserve.api.http.media_types import JSON
from normserve.api.http.replies import Reply
from normserve.api.service import Service


def add_docs(app: FastAPI, service: Service) -> None:
    @cache
    def document() -> bytes:
        return orjson.dumps(openapi.build(app, keys=bool(service.settings.api_keys)))

    async def schema(request: Request) -> Response:
        return Reply([await service.engine.threads.light.run(document)], JSON)

    async def page(request: Request) -> Response:
        text = files(__package__).joinpath("page.html").read_text("utf-8")
        # The page's links are relative, so that it works behind a proxy that adds a path prefix. At /docs/, with its
        # final slash, they would resolve one level too deep, which the <base> element corrects.
        has_slash = (request.scope.get("raw_path") or b"").endswith(b"/")
        return HTMLResponse(text.replace("<head>", '<head><base href="../">', 1) if has_slash else text)

    def add_asset(name: str, media_type: str) -> None:
        async def asset(request: Request) -> Response:
            return Response(files(__package__).joinpath(name).read_bytes(), media_type=media_type)

        app.add_api_route(f"/docs/{name}", asset, include_in_schema=False)

    async def home(request: Request) -> Response:
        return RedirectResponse("docs")

    app.router.routes = [route for route in app.router.routes if getattr(route, "path", "") != app.openapi_url]
    for path, endpoint in (("/openapi.json", schema), ("/docs", page), ("/", home)):
        app.add_api_route(path, endpoint, include_in_schema=False)
    add_asset("page.js", "text/javascript")
    add_asset("page.css", "text/css")
