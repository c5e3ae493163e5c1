"""Opens sockets to a server: directly or through the proxy that the environment names, and with TLS for https."""

import base64
import http.client
import os
import socket
import ssl
from typing import NamedTuple, Self, cast
from urllib.parse import quote, unquote, urlsplit
from urllib.request import getproxies

_DEFAULT_PORTS = {"http": 80, "https": 443, "socks5": 1080, "socks5h": 1080}


class _Address(NamedTuple):
    """The parts of a server's or a proxy's URL."""

    scheme: str
    host: str
    port: int
    path: str
    user: str
    password: str

    @classmethod
    def parse(cls, url: str, what: str, schemes: tuple[str, ...]) -> Self:
        """The messages do not repeat the URL, because it may hold a password."""
        parts = urlsplit(url.strip() if "://" in url else f"http://{url.strip()}")
        if parts.scheme not in schemes or not parts.hostname or " " in parts.hostname:
            raise ValueError(f"{what} must be a URL with a host, whose scheme is one of {', '.join(schemes)}")
        host, port = parts.hostname.encode("idna").decode(), parts.port or _DEFAULT_PORTS[parts.scheme]
        path = quote(parts.path.rstrip("/"), safe="/%:@!$&'()*+,;=")
        return cls(parts.scheme, host, port, path, unquote(parts.username or ""), unquote(parts.password or ""))

    @property
    def url_host(self) -> str:
        """The host as a URL spells it, which puts an IPv6 address in brackets."""
        return f"[{self.host}]" if ":" in self.host else self.host

    @property
    def authority(self) -> str:
        """The host and port as a Host header gives them."""
        return self.url_host if self.port == _DEFAULT_PORTS[self.scheme] else f"{self.url_host}:{self.port}"

    def credentials(self, header: str) -> dict[str, str]:
        """The header that carries the URL's user and password, if it has any."""
        if not (self.user or self.password):
            return {}
        return {header: "Basic " + base64.b64encode(f"{self.user}:{self.password}".encode()).decode()}


def _find_proxy(server: _Address) -> _Address | None:
    """The proxy that HTTP_PROXY, HTTPS_PROXY or ALL_PROXY names for this server, unless NO_PROXY exempts it."""
    proxies = getproxies()
    if not (url := proxies.get(server.scheme) or proxies.get("all")):
        return None
    # `urllib.request.proxy_bypass` would miss a `*` among other entries, and an entry that has a scheme.
    names = f".{server.host}", f".{server.host}:{server.port}", f".{server.authority}"
    for entry in proxies.get("no", "").lower().split(","):
        exempt = entry.strip().rpartition("://")[2].lstrip(".")
        if exempt == "*" or (exempt and any(name.endswith(f".{exempt}") for name in names)):
            return None
    return _Address.parse(url, "The proxy in the environment", tuple(_DEFAULT_PORTS))


def _tls_context() -> ssl.SSLContext:
    import certifi

    if file := os.environ.get("SSL_CERT_FILE"):
        return ssl.create_default_context(cafile=file)
    if folder := os.environ.get("SSL_CERT_DIR"):
        return ssl.create_default_context(capath=folder)
    return ssl.create_default_context(cafile=certifi.where())


class Route:
    """How to reach one server: its proxy, its TLS settings and the headers of each request.

    The environment is read once, when the route is made.
    """

    def __init__(self, url: str, api_key: str | None) -> None:
        key = (api_key or "").strip().removeprefix("\ufeff")  # A key that was read from a file ends in a line break.
        if not key.isprintable():
            raise ValueError("api_key must be one line of text")
        self._server = server = _Address.parse(url, "url", ("http", "https"))
        self._proxy = proxy = _find_proxy(server)
        self._tls = _tls_context() if "https" in (server.scheme, proxy and proxy.scheme) else None
        self.url = f"{server.scheme}://{server.authority}{server.path}"
        """The server's URL, without its user and password."""
        self.prefix = server.path
        """What comes before a route's path in a request line."""
        headers = {"host": server.authority, "user-agent": "normserve", "accept-encoding": "identity"}
        headers |= ({"authorization": f"Bearer {key}"} if key else {}) | server.credentials("authorization")
        if proxy and server.scheme == "http" and proxy.scheme in ("http", "https"):
            # An HTTP proxy takes a plain http request itself, with the whole URL in the request line. Requests for
            # https, and those through a SOCKS proxy, go through a tunnel that `connect` opens.
            self._server, self._proxy, self.prefix = proxy, None, self.url
            headers |= proxy.credentials("proxy-authorization")
        self.headers = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
        """The header lines that every request has."""

    def connect(self, timeout: float | None) -> socket.socket:
        """Open a socket on which to send requests. Every failure is an `OSError`."""
        server, proxy = self._server, self._proxy
        tls = self._tls if server.scheme == "https" else None
        if proxy and proxy.scheme != "http":
            return self._connect_with_python_socks(proxy, tls, timeout)
        # http.client only connects here. It parses a reply's headers too slowly to be used for requests.
        first = proxy or server
        dialer = http.client.HTTPConnection(first.host, first.port, timeout)
        if proxy:
            headers = {"host": f"{server.url_host}:{server.port}"} | proxy.credentials("proxy-authorization")
            dialer.set_tunnel(server.url_host, server.port, headers)
        try:
            dialer.connect()
            opened, dialer.sock = (
                tls.wrap_socket(dialer.sock, server_hostname=server.host) if tls else dialer.sock,
                None,
            )
            return opened
        except http.client.HTTPException as error:
            raise OSError(f"the proxy's reply is not valid HTTP: {error!r}") from error
        finally:
            dialer.close()

    def _connect_with_python_socks(
        self, proxy: _Address, tls: ssl.SSLContext | None, timeout: float | None
    ) -> socket.socket:
        """Open the tunnels that the standard library cannot: SOCKS, and TLS inside a proxy's own TLS."""
        from python_socks import ProxyError, ProxyType
        from python_socks.sync.v2 import Proxy

        kind, proxy_tls = (ProxyType.HTTP, self._tls) if proxy.scheme == "https" else (ProxyType.SOCKS5, None)
        dialer = Proxy(kind, proxy.host, proxy.port, proxy.user or None, proxy.password or None, proxy_ssl=proxy_tls)
        try:
            opened = cast(socket.socket, dialer.connect(self._server.host, self._server.port, tls, timeout).socket)
        except ProxyError as error:
            raise OSError(f"the proxy opened no tunnel: {error}") from error
        # TLS inside TLS is a wrapper, which has the methods for reading and writing, and holds the real socket.
        getattr(opened, "socket", opened).setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return opened
