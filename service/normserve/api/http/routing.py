"""Declares routes, each with its description for the docs page.

A handler takes an `HttpRequest` and returns a reply.
"""

import re
from collections.abc import Awaitable, Callable, Mapping, Sequence
from inspect import getdoc
from typing import Any, TypeVar

from fastapi import APIRouter, Request, Response
from starlette.routing import compile_path

from normserve.api.http.request import HttpRequest

Handler = Callable[[HttpRequest], Awaitable[Response]]
DirectRoute = tuple[re.Pattern[str], str, Handler]
"""A route that bypasses FastAPI: its path as a regular expression, its path template, and its handler."""
H = TypeVar("H", bound=Handler)

REQUEST_KEY = "normserve.request"
"""The key under which the gateway stores the `HttpRequest` in the ASGI scope."""
FILE = {"type": "string", "format": "binary"}
MODELS: dict[str, type] = {}
"""The types that routes refer to, by name. To keep startup fast, their schemas are built on the first docs request."""


def schema_name(class_name: str) -> str:
    """The public name of a type in the OpenAPI document: `messages.PlanJson` is published as Plan."""
    return class_name.removesuffix("Json")


def ref(model: type) -> dict[str, str]:
    """An OpenAPI reference to the schema of a pydantic model or a TypedDict."""
    name = schema_name(model.__name__)
    if MODELS.setdefault(name, model) is not model:
        raise ValueError(f"OpenAPI cannot hold two schemas named {name}")
    return {"$ref": f"#/components/schemas/{name}"}


def json_content(model: type, example: object = None) -> dict[str, Any]:
    """The OpenAPI `content` of a JSON body that has the type `model`."""
    return {"application/json": {"schema": ref(model)} | ({} if example is None else {"example": example})}


def parameter(name: str, place: str, about: str, schema: dict[str, Any], example: object = None) -> dict[str, Any]:
    """The OpenAPI description of a parameter. `place` is "path", "query" or "header"."""
    described = {"name": name, "in": place, "required": place == "path", "description": about, "schema": schema}
    return described | ({} if example is None else {"example": example})


class Routes:
    """A group of routes, which `create_app` adds to the application."""

    def __init__(self) -> None:
        self.router = APIRouter()
        self.direct: list[DirectRoute] = []
        """The POST routes that the gateway calls itself, because FastAPI's dispatch takes longer than a small run."""
        self._methods: list[tuple[re.Pattern[str], str]] = []

    def methods(self, path: str) -> list[str]:
        """The HTTP methods that these routes accept at `path`."""
        return [method for pattern, method in self._methods if pattern.match(path)]

    def add(
        self,
        method: str,
        path: str,
        tag: str,
        summary: str,
        *,
        replies: Mapping[int, tuple[str, dict[str, Any] | None]],
        body: dict[str, Any] | None = None,
        parameters: Sequence[dict[str, Any]] = (),
        description: str | None = None,
        direct: bool = False,
    ) -> Callable[[H], H]:
        """Return a decorator that registers a handler.

        `replies` maps each status to its meaning and its OpenAPI content; errors in the common format are left out.
        `description` defaults to the handler's docstring, which users therefore read on the docs page.
        """

        def register(handler: H) -> H:
            async def endpoint(request: Request) -> Response:
                return await handler(request.scope[REQUEST_KEY])

            extra: dict[str, Any] = {"parameters": list(parameters)} if parameters else {}
            if body:
                extra["requestBody"] = {"required": True, "content": body}
            self.router.add_api_route(
                path,
                endpoint,
                methods=[method],
                tags=[tag],
                summary=summary,
                description=description or getdoc(handler) or "",
                operation_id=re.sub(r"\W+", "_", f"{method.lower()}{path}").rstrip("_"),
                status_code=min(replies),
                response_class=Response,
                responses={
                    status: {"description": meaning} | ({"content": content} if content else {})
                    for status, (meaning, content) in replies.items()
                },
                openapi_extra=extra,
            )
            self._methods.append((pattern := compile_path(path)[0], method))
            if direct:
                self.direct.append((pattern, path, handler))
            return handler

        return register
