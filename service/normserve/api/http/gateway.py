"""The outermost ASGI layer, which every request passes through.

It checks access, opens the request's memory reservation, turns exceptions into error replies, and records the request
in the metrics and the log.
"""

import asyncio
import itertools
import logging
import re
import secrets
import time
from collections.abc import Awaitable, Sequence
from contextlib import closing, suppress
from functools import lru_cache, partial
from urllib.parse import quote_from_bytes

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from normserve.api.http.access import Access, needs_key
from normserve.api.http.asgi_channel import AsgiChannel
from normserve.api.http.replies import error_reply
from normserve.api.http.request import EXTENSION, ClientLeft, HttpRequest, RequestChannel
from normserve.api.http.routing import REQUEST_KEY, DirectRoute, Handler
from normserve.api.logs import RequestLog
from normserve.api.service import Service
from normserve.errors import Busy, NormserveError, Unavailable

log = logging.getLogger("normserve.requests")

_REQUEST_ID = re.compile(r"[\w.:=-]{1,128}", re.ASCII)
_PROBES = ("/healthz", "/readyz", "/metrics", "/v2/health/live", "/v2/health/ready")
_LONGEST_DIRECT_PATH = 256
"""The longest path that is routed directly, which bounds the cache of paths. FastAPI routes a longer one."""
_quote_path = lru_cache(256)(partial(quote_from_bytes, safe="/%:"))


def _find_direct(routes: Sequence[DirectRoute], path: str) -> tuple[str, dict[str, str], Handler] | None:
    """The path template, path parameters and handler of the direct route that matches `path`, if any."""
    for pattern, template, handler in routes:
        if match := pattern.match(path):
            return template, match.groupdict(), handler
    return None


class _Sender:
    """Wraps ASGI's `send` for one reply, to add the headers that every reply has and to remember the status."""

    def __init__(self, service: Service, send: Send, request_id: str) -> None:
        self._service, self._send, self.request_id = service, send, request_id
        self.status = 0

    def __call__(self, message: Message) -> Awaitable[None]:
        if message["type"] == "http.response.start":
            self.status = message["status"]
            message["headers"] = headers = [*message.get("headers", ()), (b"x-request-id", self.request_id.encode())]
            if self._service.draining:
                headers.append((b"connection", b"close"))
        return self._send(message)


class Gateway:
    def __init__(self, service: Service, app: ASGIApp, direct: Sequence[DirectRoute]) -> None:
        self._service, self._app = service, app
        self._access, self._log = Access(service.settings), RequestLog(service.settings.log_format)
        self._find_direct = lru_cache(256)(partial(_find_direct, direct))
        self._ids = map(f"{secrets.token_hex(6)}-{{:x}}".format, itertools.count(1))

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
        elif connection := (scope.get("extensions") or {}).get(EXTENSION):
            await self._serve(scope, connection, receive, send)
        else:
            with closing(AsgiChannel(self._service.settings, scope, receive, send)) as channel:
                # Copy the scope, because `_serve` changes HEAD to GET, and the server needs the original method.
                await self._serve(dict(scope), channel, receive, channel.send)

    async def _serve(self, scope: Scope, channel: RequestChannel, receive: Receive, send: Send) -> None:
        service = self._service
        request = scope[REQUEST_KEY] = HttpRequest(service, scope, channel)
        given, method = request.headers.get("x-request-id", ""), scope["method"]
        sender = _Sender(service, send, given if given and _REQUEST_ID.fullmatch(given) else next(self._ids))
        if method == "HEAD":
            scope["method"] = "GET"  # the server leaves out the body
        scope["path"] = scope["path"].removesuffix("/") or "/"
        service.in_flight += 1
        try:
            with request.context.reservation:
                error_response = await self._dispatch(request, receive, sender)
            if error_response:
                with suppress(NormserveError):  # the client may have left or stopped reading
                    await error_response(scope, receive, sender)
        except asyncio.CancelledError:
            if not channel.stopped:
                raise
        finally:
            request.context.ended = True
            del scope[REQUEST_KEY]
            service.in_flight -= 1
            self._record(request, method, sender)

    async def _dispatch(self, request: HttpRequest, receive: Receive, sender: _Sender) -> ASGIApp | None:
        """Run the request's handler. If it fails, return the error reply, which the caller must send."""
        scope, path = request.scope, request.scope["path"]
        if fault := request.channel.stopped:
            return _error_reply_for(fault, path, sender)
        try:
            self._access.check(path, request.headers)
            if self._service.refusing and needs_key(path):
                raise Unavailable("The server is draining before it stops; try another replica")
            if scope["method"] == "POST" and len(path) <= _LONGEST_DIRECT_PATH and (found := self._find_direct(path)):
                request.route, scope["path_params"], handler = found
                await (await handler(request))(scope, receive, sender)
                return None
            await self._app(scope, receive, sender)
            return None
        except asyncio.CancelledError:
            if not ((reason := request.channel.stopped) and (task := asyncio.current_task())):
                raise
            task.uncancel()
            return _error_reply_for(reason, path, sender)
        except NormserveError as error:
            return _error_reply_for(error, path, sender)
        except MemoryError:
            log.error("request %s found the host out of memory; lower --memory-budget", sender.request_id)
            return _error_reply_for(Busy("The host is out of memory just now; try again shortly"), path, sender)
        except Exception:
            log.exception("request %s failed", sender.request_id)
            return _error_reply_for(
                NormserveError(f"Internal error; look for request {sender.request_id} in the server's log"),
                path,
                sender,
            )

    def _record(self, request: HttpRequest, method: str, sender: _Sender) -> None:
        scope, status, seconds = request.scope, sender.status, time.monotonic() - request.context.began
        if request.admitted_as is not None and request.length and (status < 300 or status == Busy.status):
            refused = status == Busy.status
            request.engine.admission.record(request.context, request.admitted_as, request.length, refused=refused)
        route = getattr(scope.get("route"), "path", request.route)
        self._service.metrics.record_request(route, method, status, seconds)
        level, level_name = (logging.DEBUG, "DEBUG") if route in _PROBES else (logging.INFO, "INFO")
        if log.isEnabledFor(level):
            path = _quote_path((scope.get("raw_path") or scope["path"].encode())[:256])
            self._log.add(level_name, sender.request_id, method, path, status, seconds * 1e3, request.device)


def _error_reply_for(error: NormserveError, path: str, sender: _Sender) -> ASGIApp | None:
    """The reply for an error, or None if the client has left or another reply has already begun.

    A reply that has begun can only be cut off. In each case the request is recorded under the error's status.
    """
    begun, sender.status = sender.status, error.status
    return None if begun or isinstance(error, ClientLeft) else error_reply(error, path)
