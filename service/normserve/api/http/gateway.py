"""What every request passes through: the access check, its memory reservation, errors, metrics and the log."""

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
from normserve.api.http.request import EXTENSION, Channel, ClientLeft, HttpRequest
from normserve.api.http.routing import REQUEST_KEY, DirectRoute
from normserve.api.logs import log_request
from normserve.api.service import Service
from normserve.errors import Busy, NormserveError, Unavailable

log = logging.getLogger("normserve.requests")

_REQUEST_ID = re.compile(r"[\w.:=-]{1,128}", re.ASCII)
_PROBES = ("/healthz", "/readyz", "/metrics", "/v2/health/live", "/v2/health/ready")
_printable = lru_cache(256)(partial(quote_from_bytes, safe="/%:"))


class _Sender:
    """ASGI's `send` for one reply. It adds the headers that every reply has, and remembers the status."""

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
        self._service, self._app, self._direct = service, app, direct
        self._access = Access(service.settings)
        self._ids = map(f"{secrets.token_hex(6)}-{{:x}}".format, itertools.count(1))

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
        elif connection := (scope.get("extensions") or {}).get(EXTENSION):
            await self._serve(scope, connection, receive, send)
        else:
            with closing(AsgiChannel(self._service.settings, scope, receive, send)) as channel:
                # A copy, since the server reads the method that `_serve` changes.
                await self._serve(dict(scope), channel, receive, channel.send)

    async def _serve(self, scope: Scope, channel: Channel, receive: Receive, send: Send) -> None:
        service = self._service
        request = scope[REQUEST_KEY] = HttpRequest(service, scope, channel)
        given, method = request.headers.get("x-request-id", ""), scope["method"]
        sender = _Sender(service, send, given if _REQUEST_ID.fullmatch(given) else next(self._ids))
        if method == "HEAD":
            scope["method"] = "GET"  # the server leaves out the body
        scope["path"] = scope["path"].removesuffix("/") or "/"
        service.in_flight += 1
        try:
            with request.context.reservation:
                refusal = await self._attempt(request, receive, sender)
            if refusal:
                with suppress(NormserveError):  # the client does not read
                    await refusal(scope, receive, sender)
        except asyncio.CancelledError:
            if not channel.stopped:
                raise
        finally:
            request.context.ended = True
            del scope[REQUEST_KEY]
            service.in_flight -= 1
            self._record(request, method, sender)

    async def _attempt(self, request: HttpRequest, receive: Receive, sender: _Sender) -> ASGIApp | None:
        """Serve the request, or give the error reply that is yet to be sent."""
        scope, path = request.scope, request.scope["path"]
        if fault := request.channel.stopped:
            return _refusal(fault, path, sender)
        try:
            self._access.check(path, request.headers)
            if self._service.refusing and needs_key(path):
                raise Unavailable("The server is draining; try another replica")
            for pattern, route, handler in self._direct if scope["method"] == "POST" else ():
                if match := pattern.match(path):
                    scope["path_params"], request.route = match.groupdict(), route
                    await (await handler(request))(scope, receive, sender)
                    return None
            await self._app(scope, receive, sender)
            return None
        except asyncio.CancelledError:
            if not ((reason := request.channel.stopped) and (task := asyncio.current_task())):
                raise
            task.uncancel()
            return _refusal(reason, path, sender)
        except NormserveError as error:
            return _refusal(error, path, sender)
        except MemoryError:
            log.error("request %s found the host out of memory; lower --memory-budget", sender.request_id)
            return _refusal(Busy("The host is out of memory just now; try again shortly"), path, sender)
        except Exception:
            log.exception("request %s failed", sender.request_id)
            return _refusal(NormserveError(f"A fault in the server; its log has {sender.request_id}"), path, sender)

    def _record(self, request: HttpRequest, method: str, sender: _Sender) -> None:
        scope, status, seconds = request.scope, sender.status, time.monotonic() - request.context.began
        if request.admitted_as is not None and request.length and (status < 300 or status == Busy.status):
            refused = status == Busy.status
            request.engine.admission.record(request.context, request.admitted_as, request.length, refused=refused)
        route = getattr(scope.get("route"), "path", request.route)
        self._service.metrics.answered(route, method, status, seconds)
        level = logging.DEBUG if route in _PROBES else logging.INFO
        if log.isEnabledFor(level):
            fields = {
                "request_id": sender.request_id,
                "method": method,
                "path": _printable((scope.get("raw_path") or scope["path"].encode())[:256]),
                "status": status,
                "ms": round(seconds * 1e3, 2),
                "device": request.device,
            }
            log_request(self._service.settings.log_format, level, fields)


def _refusal(error: NormserveError, path: str, sender: _Sender) -> ASGIApp | None:
    """A reply that has begun can only be cut off. It is recorded under the status of what went wrong."""
    begun, sender.status = sender.status, error.status
    return None if begun or isinstance(error, ClientLeft) else error_reply(error, path)
