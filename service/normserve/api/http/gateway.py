"""What every request passes through: access, the clock, errors, metrics and the log."""

import asyncio
import itertools
import logging
import re
import secrets
import time
from collections.abc import Awaitable, Sequence
from contextlib import suppress
from functools import lru_cache, partial
from urllib.parse import quote_from_bytes

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from normserve.api.http.access import Access, needs_key
from normserve.api.http.connection import ClientLeft
from normserve.api.http.replies import error_reply
from normserve.api.http.request import Call
from normserve.api.http.routing import Handler
from normserve.api.logs import log_request
from normserve.api.service import Service
from normserve.errors import Busy, NormserveError, Unavailable

log = logging.getLogger("normserve.requests")

_REQUEST_ID = re.compile(r"[\w.:=-]{1,128}", re.ASCII)
_PROBES = ("/healthz", "/readyz", "/metrics", "/v2/health/live", "/v2/health/ready")
_printable = lru_cache(256)(partial(quote_from_bytes, safe="/%:"))


class _Exchange:
    """Sends one reply, and notes what became of it."""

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
    def __init__(self, service: Service, app: ASGIApp, direct: Sequence[tuple[re.Pattern[str], str, Handler]]) -> None:
        self._service, self._app, self._direct = service, app, direct
        self._access = Access(service.settings)
        self._ids = map(f"{secrets.token_hex(6)}-{{:x}}".format, itertools.count(1))

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        service = self._service
        call = scope["normserve.call"] = Call(service, scope)
        given, method = call.headers.get("x-request-id", ""), scope["method"]
        exchange = _Exchange(service, send, given if _REQUEST_ID.fullmatch(given) else next(self._ids))
        if method == "HEAD":
            scope["method"] = "GET"  # the connection leaves out the body
        service.in_flight += 1
        try:
            with call.reservation:
                refusal = await self._attempt(call, receive, exchange)
            if refusal:
                with suppress(NormserveError):  # it does not read
                    await refusal(scope, receive, exchange)
        except asyncio.CancelledError:
            if not call.connection.stopped:
                raise
        finally:
            call.close(exchange.status)
            del scope["normserve.call"]
            service.in_flight -= 1
            self._record(call, method, exchange)

    async def _attempt(self, call: Call, receive: Receive, exchange: _Exchange) -> ASGIApp | None:
        """The refusal to send, if any."""
        scope, path = call.scope, call.scope["path"]
        if fault := call.connection.stopped:
            return _refusal(fault, path, exchange)
        try:
            self._access.check(path, call.headers)
            if self._service.refusing and needs_key(path):
                raise Unavailable("The server is draining; try another replica")
            for pattern, route, handler in self._direct if scope["method"] == "POST" else ():
                if match := pattern.match(path):
                    scope["path_params"], call.route = match.groupdict(), route
                    await (await handler(call))(scope, receive, exchange)
                    return None
            await self._app(scope, receive, exchange)
            return None
        except asyncio.CancelledError:
            if not ((reason := call.connection.stopped) and (task := asyncio.current_task())):
                raise
            task.uncancel()
            return _refusal(reason, path, exchange)
        except NormserveError as error:
            return _refusal(error, path, exchange)
        except MemoryError:
            log.error("request %s found the host out of memory; lower --memory-budget", exchange.request_id)
            return _refusal(Busy("The host is out of memory just now; try again shortly"), path, exchange)
        except Exception:
            log.exception("request %s failed", exchange.request_id)
            return _refusal(NormserveError(f"A fault in the server; its log has {exchange.request_id}"), path, exchange)

    def _record(self, call: Call, method: str, exchange: _Exchange) -> None:
        scope, seconds = call.scope, time.monotonic() - call.began
        route = getattr(scope.get("route"), "path", call.route)
        self._service.metrics.answered(route, method, exchange.status, seconds)
        level = logging.DEBUG if route in _PROBES else logging.INFO
        if log.isEnabledFor(level):
            fields = {
                "request_id": exchange.request_id,
                "method": method,
                "path": _printable(scope["raw_path"][:256]),
                "status": exchange.status,
                "ms": round(seconds * 1e3, 2),
                "device": call.device,
            }
            log_request(self._service.settings.log_format, level, fields)


def _refusal(error: NormserveError, path: str, exchange: _Exchange) -> ASGIApp | None:
    """A reply that has begun can only be cut off. It is recorded under the status of what went wrong."""
    begun, exchange.status = exchange.status, error.status
    return None if begun or isinstance(error, ClientLeft) else error_reply(error, path)
