"""Decides who may call the server. It checks API keys, and keeps out the web pages that a user has open in a browser.

A web page has two ways in. It can post to any port of the user's machine, which the `Origin` header reveals. Or it
can point its own host name at the server's address (DNS rebinding), which only the `Host` header reveals.
"""

import hashlib
import hmac
import ipaddress
import re
from collections.abc import Mapping
from functools import lru_cache

from normserve.api.settings import Settings, is_loopback
from normserve.errors import Forbidden, Unauthorized, quoted

_PRIVATE_SUFFIXES = (".localhost", ".svc", ".cluster.local")


def needs_key(path: str) -> bool:
    return path.startswith(("/v1", "/v2")) and path not in ("/v2/health/live", "/v2/health/ready")


def _name_in(host: str) -> str:
    """The name or address in a Host header, without its port, an IPv6 address's brackets, or a final dot."""
    name = re.sub(r":[0-9]*\Z", "", host)
    return name[1:-1] if name.startswith("[") and name.endswith("]") else name.removesuffix(".")


def _is_private_name(name: str) -> bool:
    """Whether public DNS cannot answer for this name, so that no outside web page can point it at this server."""
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return "." not in name or name.endswith(_PRIVATE_SUFFIXES)
    return True


class Access:
    """Checks the Host, Origin and Authorization headers of each request against the server's settings."""

    def __init__(self, settings: Settings) -> None:
        # Keys are compared as digests, which all have one length, so the time taken does not reveal a key's length.
        self._keys = [hashlib.sha256(key.encode()).digest() for key in settings.api_keys]
        self._origins, self._hosts = settings.allowed_origins, settings.allowed_hosts
        self._own_name, self._on_loopback = _name_in(settings.host.lower()), is_loopback(settings.host)
        self._accepts_host = lru_cache(64)(self._is_accepted_host)

    def _is_accepted_host(self, host: str) -> bool:
        name = _name_in(host)
        # "*" gives the empty suffix, which matches every name.
        domains = tuple(allowed[1:] for allowed in self._hosts if allowed.startswith("*"))
        if name in self._hosts or host in self._hosts or name.endswith(domains):
            return True
        if self._on_loopback:
            return is_loopback(name) or name in ("", "0.0.0.0")
        # A web page does not know the keys, so with keys it gains nothing from reaching the server.
        return bool(self._keys) or _is_private_name(name) or name == self._own_name

    def check(self, path: str, headers: Mapping[str, str]) -> None:
        """Raise `Forbidden` or `Unauthorized` unless the request may be served."""
        host = headers.get("host", "").lower()
        if not self._accepts_host(host):
            raise Forbidden(
                f"Host {quoted(host)} is not a known name of this server; "
                "if it is yours, add it to --allowed-hosts (NORMSERVE_ALLOWED_HOSTS)"
            )
        origin = headers.get("origin", "").lower()
        if origin and origin.partition("://")[2] != host and not {origin, "*"}.intersection(self._origins):
            raise Forbidden(f"Web pages of {quoted(origin)} may not call this server; add it to --allowed-origins")
        if self._keys and needs_key(path):
            scheme, _, key = headers.get("authorization", "").partition(" ")
            if scheme.lower() != "bearer":
                raise Unauthorized("This server needs a key; send the header Authorization: Bearer KEY")
            given = hashlib.sha256(key.encode("latin-1").strip()).digest()
            if not sum(hmac.compare_digest(given, known) for known in self._keys):
                raise Unauthorized("The key is not one of this server's")
