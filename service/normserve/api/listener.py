"""The server's listening socket."""

import logging
import socket

from normserve.api.settings import Settings, is_loopback
from normserve.engine.settings import VERSION
from normserve.errors import Unavailable

log = logging.getLogger(__name__)


def listen(settings: Settings) -> socket.socket:
    """Open the port, and say so in the log. Connections wait in its backlog until they are accepted."""
    try:
        family, *_, address = socket.getaddrinfo(settings.host, settings.port, type=socket.SOCK_STREAM)[0]
        both = family == socket.AF_INET6 and address[0] == "::" and socket.has_dualstack_ipv6()
        listener = socket.create_server(address, family=family, backlog=2048, dualstack_ipv6=both)
    except (OSError, UnicodeError) as error:
        where, cause = f"{settings.host}:{settings.port}", getattr(error, "strerror", "it is no host name")
        raise Unavailable(f"Cannot listen on {where}: {cause}. Choose another --host or --port") from None
    host = f"[{settings.host}]" if ":" in settings.host else settings.host
    url = f"http://{host}:{listener.getsockname()[1]}"
    log.info("normserve %s listens on %s; its docs are at %s/docs", VERSION, url, url)
    if not settings.api_keys and not is_loopback(settings.host):
        log.warning("Anyone who can reach %s may use it: no API key is set (NORMSERVE_API_KEYS)", url)
    return listener
