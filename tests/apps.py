"""The ASGI app in the tests' own process, for tests that need no socket."""

from contextlib import ExitStack

import httpx
from anyio.from_thread import start_blocking_portal

from normserve.api.app import create_app
from normserve.api.service import Service
from normserve.api.settings import Settings
from tests.servers import wait_for


class _Transport(httpx.BaseTransport):
    """httpx's ASGI transport, for its blocking client."""

    def __init__(self, app, portal):
        self._asgi, self._portal = httpx.ASGITransport(app), portal

    def handle_request(self, request):
        async def exchange():
            sent = httpx.Request(request.method, request.url, headers=request.headers, stream=httpx.ByteStream(body))
            reply = await self._asgi.handle_async_request(sent)
            return httpx.Response(reply.status_code, headers=reply.headers, content=await reply.aread())

        body = request.read()
        return self._portal.call(exchange)


class App(ExitStack):
    """On the CPU alone, and with plans in memory, unless `settings` say otherwise."""

    def __init__(self, **settings):
        super().__init__()
        self.service = Service(Settings(**{"backends": "cpu", "store": ""} | settings))
        self.callback(self.service.engine.close)
        portal = self.enter_context(start_blocking_portal())
        self.enter_context(portal.wrap_async_context_manager(self.service.running()))
        transport = _Transport(create_app(self.service), portal)
        self.http = httpx.Client(transport=transport, base_url="http://localhost", trust_env=False)
        wait_for(lambda: self.service.ready, 180, "the app's start")
