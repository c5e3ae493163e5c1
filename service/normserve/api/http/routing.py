"""Routes: a handler takes a `Call` and gives a reply, and the docs page learns of it here."""

import re
from collections.abc import Awaitable, Callable, Mapping, Sequence
from inspect import getdoc
from typing import Any, TypeVar

from fastapi import APIRouter, Request, Response
from pydantic import BaseModel
from starlette.routing import compile_path

from normserve.api.http.request import Call

Handler = Callable[[Call], Awaitable[Response]]
H = TypeVar("H", bound=Handler)

MODELS: dict[str, type[BaseModel]] = {}
"""The models that routes refer to. Their schemas are made when the docs are first asked for, not at start."""


def ref(model: type[BaseModel]) -> dict[str, str]:
    MODELS[model.__name__] = model
    return {"$ref": f"#/components/schemas/{model.__name__}"}


def json_content(model: type[BaseModel], example: object = None) -> dict[str, Any]:
    return {"application/json": {"schema": ref(model)} | ({} if example is None else {"example": example})}


def parameter(name: str, place: str, about: str, schema: dict[str, Any], example: object = None) -> dict[str, Any]:
    described = {"name": name, "in": place, "required": place == "path", "description": about, "schema": schema}
    return described | ({} if example is None else {"example": example})


class Routes:
    def __init__(self) -> None:
        self.router = APIRouter()
        self.direct: list[tuple[re.Pattern[str], str, Handler]] = []
        """POST routes that the gateway calls itself: FastAPI's own layers take longer than a small run."""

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
                return await handler(call_of(request))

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
            if direct:
                self.direct.append((compile_path(path)[0], path, handler))
            return handler

        return register


def call_of(request: Request) -> Call:
    return request.scope["normserve.call"]
