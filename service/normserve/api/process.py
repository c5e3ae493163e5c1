"""Sets up a server process, opens its listening socket, and exits it."""

import gc
import logging
import os
import socket
import sys
from typing import NoReturn

from normserve.api import logs
from normserve.api.settings import Settings, is_loopback
from normserve.engine.settings import VERSION
from normserve.errors import Unavailable

log = logging.getLogger(__name__)


def prepare(settings: Settings) -> None:
    """Tune the interpreter and configure logging. A lone server, the supervisor and each worker all call this."""
    # At the default threshold of 700, garbage collection takes half the time of parsing JSON that has many lists.
    gc.set_threshold(10_000)
    # While another thread parses JSON, the event loop waits this long for the GIL, several times in each request.
    sys.setswitchinterval(0.001)
    logs.configure(settings.log_format, settings.log_level)


def listen(settings: Settings) -> socket.socket:
    """Open the listening socket and log its URL. Connections wait in its backlog until the server accepts them."""
    try:
        family, *_, address = socket.getaddrinfo(settings.host, settings.port, type=socket.SOCK_STREAM)[0]
        both = family == socket.AF_INET6 and address[0] == "::" and socket.has_dualstack_ipv6()
        listener = socket.create_server(address, family=family, backlog=2048, dualstack_ipv6=both)
    except (OSError, UnicodeError) as error:
        where, cause = f"{settings.host}:{settings.port}", getattr(error, "strerror", "it is not a valid host name")
        raise Unavailable(f"Cannot listen on {where}: {cause}. Choose another --host or --port") from None
    host = f"[{settings.host}]" if ":" in settings.host else settings.host
    url = f"http://{host}:{listener.getsockname()[1]}"
    log.info("normserve %s listens on %s; its docs are at %s/docs", VERSION, url, url)
    if not settings.api_keys and not is_loopback(settings.host):
        log.warning("Anyone who can reach %s may use it: no API key is set (NORMSERVE_API_KEYS)", url)
    return listener


def leave(code: int) -> NoReturn:
    """Exit at once. A normal exit would unload the GPU drivers, while a thread may be compiling or stuck in one."""
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(code)
