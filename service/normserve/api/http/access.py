"""Who may call: keys, and a guard against web pages, which can post untyped JSON to any port without asking."""

import hashlib
import hmac
from collections.abc import Mapping
from functools import lru_cache

from normserve.api.settings import Settings, is_loopback
from normserve.errors import Forbidden, Unauthorized, quoted


def needs_key(path: str) -> bool:
    return path.startswith(("/v1", "/v2")) and path not in ("/v2/health/live", "/v2/health/ready")


@lru_cache(64)
def _host_name(host: str) -> tuple[str, bool]:
    name = host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]
    return name, is_loopback(name) or name in ("", "0.0.0.0")


class Access:
    def __init__(self, settings: Settings) -> None:
        # Digests have one length, so comparing them tells nothing of a key's.
        self._keys = [hashlib.sha256(key.encode()).digest() for key in settings.api_keys]
        self._origins, self._hosts = settings.allowed_origins, settings.allowed_hosts
        self._on_loopback = is_loopback(settings.host)

    def check(self, path: str, headers: Mapping[str, str]) -> None:
        host = headers.get("host", "").lower()
        name, local = _host_name(host)
        if self._on_loopback and not local and name not in self._hosts and host not in self._hosts:
            # A page can point its own host name at 127.0.0.1, and is then of the same origin.
            raise Forbidden(f"Host {quoted(host)} is not this machine; for a local proxy, add it to --allowed-hosts")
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
