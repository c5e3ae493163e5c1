"""Runs the application in one process with uvicorn, and drains its requests when a signal tells it to stop."""

import asyncio
import gc
import logging
import math
import signal
import socket
import time
from collections.abc import Callable
from functools import partial
from types import FrameType
from typing import Any

import uvicorn

from normserve.api.app import create_app
from normserve.api.http.connection import Connection
from normserve.api.service import Service
from normserve.errors import Unavailable

log = logging.getLogger(__name__)

_TICK_SECONDS = 0.1


class Server(uvicorn.Server):
    """uvicorn's server, with our own `Connection` as its HTTP protocol and our own sequence for shutting down."""

    def __init__(self, service: Service) -> None:
        settings = service.settings
        protocol: Any = partial(Connection, settings)
        super().__init__(
            uvicorn.Config(
                create_app(service),
                http=protocol,
                ws="none",
                lifespan="off",
                interface="asgi3",
                log_config=None,
                access_log=False,
                proxy_headers=False,
                server_header=False,
                timeout_graceful_shutdown=1,
            )
        )
        self._service = service
        self._failure: Exception | None = None
        self._signalled_at = self._refuse_at = self._stop_at = math.inf

    def run_until_stopped(self, listeners: list[socket.socket]) -> None:
        """Serve until the drain has ended. If the engine cannot start, raise its error."""
        try:
            self.run(listeners)
        finally:
            self._service.engine.close()
        if self._failure:
            raise self._failure

    async def main_loop(self) -> None:
        async with self._service.running() as start, asyncio.TaskGroup() as group:
            tasks = group.create_task(self._await_start(start)), group.create_task(self._drain())
            await super().main_loop()
            for task in tasks:
                task.cancel()

    async def _await_start(self, start: asyncio.Task[None]) -> None:
        try:
            await start
        except Exception as error:
            self._failure, self.should_exit = error, True
            for connection in self._busy_connections():  # these requests are waiting for a start that will never end
                connection.stop(Unavailable("The server could not start; its log has the cause"))
        # The objects that exist after startup live until exit. Freezing them saves the garbage collector from scanning
        # them each time that parsing JSON triggers a collection.
        gc.freeze()

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """Begin the drain. A second Ctrl-C ends it at once.

        This replaces uvicorn's handler, which raises the signal again afterwards and so gives a nonzero exit code.
        """
        service, now = self._service, time.monotonic()
        if not service.draining:
            self._signalled_at, self._stop_at = now, now + service.settings.drain_seconds
            self._refuse_at = now + (service.settings.drain_delay_seconds if sig == signal.SIGTERM else 0)
            service.draining = True
        elif sig == signal.SIGINT:
            self._stop_at = now

    async def _drain(self) -> None:
        """Wait for a signal, serve on for the drain delay, let the open requests finish, and then exit."""
        service = self._service
        await self._wait_until(lambda: service.draining)
        log.info("Draining, with %d requests under way", service.in_flight)
        await self._wait_until(lambda: time.monotonic() >= self._refuse_at)
        if self._serves_earlier_requests():
            # Keep the port open while those requests finish, so that the readiness probe can answer 503.
            service.refusing = True
            await self._wait_until(lambda: not self._serves_earlier_requests())
        # Close the port before exiting. Every load balancer retries a refused connection, but few retry a 503, or a
        # POST whose connection was dropped.
        await self.stop_accepting()
        await asyncio.sleep(_TICK_SECONDS)  # let the connections that were just accepted send their requests
        await self._wait_until(lambda: not service.in_flight)
        self._abort_overdue_requests()
        self.should_exit = True

    async def stop_accepting(self) -> None:
        for listener in self.servers:
            listener.close()

    async def _wait_until(self, condition: Callable[[], bool]) -> None:
        """Wait until `condition` holds, or until --drain-seconds have passed since the signal."""
        while not condition() and time.monotonic() < self._stop_at:
            await asyncio.sleep(_TICK_SECONDS)

    def _busy_connections(self) -> list[Connection]:
        connections: Any = self.server_state.connections
        return [connection for connection in connections if connection.serving]

    def _serves_earlier_requests(self) -> bool:
        """Whether a request that began before the signal is still being served."""
        return any(connection.began <= self._signalled_at for connection in self._busy_connections())

    def _abort_overdue_requests(self) -> None:
        if overdue := self._busy_connections():
            log.warning("%d requests are cut short; --drain-seconds gives them longer", len(overdue))
        for connection in overdue:
            connection.stop(Unavailable("The server stopped before this request ended; try another replica"))
