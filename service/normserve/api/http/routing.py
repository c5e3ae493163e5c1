"""Routes: a handler takes an `HttpRequest` and gives a reply. Adding one also describes it for the docs page."""

import re
from collections.abc import Awaitable, Callable, Mapping, Sequence
from inspect import getdoc
from typing import Any, TypeVar

from fastapi import APIRouter, Request, Response
from starlette.routing import compile_path

from normserve.api.http.request import HttpRequest

Handler = Callable[[HttpRequest], Awaitable[Response]]
DirectRoute = tuple[re.Pattern[str], str, Handler]
"""A path as a pattern and as a template, and its handler."""
H = TypeVar("H", bound=Handler)

REQUEST_KEY = "normserve.request"
"""Where the gateway puts the `HttpRequest` in ASGI's scope."""
FILE = {"type": "string", "format": "binary"}
MODELS: dict[str, type] = {}
"""The models that routes refer to. Their schemas are made when the docs are first asked for, not at start."""


def ref(model: type) -> dict[str, str]:
    """A reference to the schema of a pydantic model or a TypedDict."""
    if MODELS.setdefault(model.__name__, model) is not model:
        raise ValueError(f"OpenAPI cannot hold two schemas named {model.__name__}")
    return {"$ref": f"#/components/schemas/{model.__name__}"}


def json_content(model: type, example: object = None) -> dict[str, Any]:
    return {"application/json": {"schema": ref(model)} | ({} if example is None else {"example": example})}


def parameter(name: str, place: str, about: str, schema: dict[str, Any], example: object = None) -> dict[str, Any]:
    described = {"name": name, "in": place, "required": place == "path", "description": about, "schema": schema}
    return described | ({} if example is None else {"example": example})


class Routes:
    def __init__(self) -> None:
        self.router = APIRouter()
        self.direct: list[DirectRoute] = []
        """POST routes that the gateway calls itself: FastAPI's own layers take longer than a small run."""
        self._methods: list[tuple[re.Pattern[str], str]] = []

    def methods(self, path: str) -> list[str]:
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
        """`replies` has each status of success, with its meaning and content. The docstring is the description."""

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
