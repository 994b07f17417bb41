"""Which paths need a key, and the checks that keep a foreign web page from driving a local server."""

import ipaddress
from functools import lru_cache
from urllib.parse import urlsplit

from twinfer.service.dataplane.keys import Keys, Metadata
from twinfer.service.errors import ForbiddenError

_HEALTH = ("/v2/health/live", "/v2/health/ready")
_GUARDED = ("/v1", "/v2", "/v3", "/metrics")
"""These prefixes are the API. Pages hold no data, and a browser must reach them to ask for the key."""


class Gate:
    def __init__(self, keys: Keys, allowed_hosts: str) -> None:
        self._keys = keys
        self._hosts = frozenset(["localhost", *(host.strip() for host in allowed_hosts.lower().split(","))])

    def admit(self, path: str, headers: Metadata) -> None:
        """Raise unless the request may go on."""
        if path in _HEALTH:
            return
        host = headers.get(b"host", b"").decode("latin-1").lower()
        if (origin := headers.get(b"origin")) is not None:
            _check_origin(origin.decode("latin-1").lower(), host)
        # A page can point its own name at this machine, but it cannot know a key.
        if not self._keys.are_required and not _is_ours(host, self._hosts):
            raise ForbiddenError(f"this server does not answer to Host {host[:100]!r}; add it to --allowed-hosts")
        if path.startswith(_GUARDED):
            self._keys.require_caller(headers)


def _check_origin(origin: str, host: str) -> None:
    if origin not in (f"http://{host}", f"https://{host}"):
        raise ForbiddenError(f"a page from Origin {origin[:100]!r} may not call this server")


@lru_cache(maxsize=64)
def _is_ours(host: str, names: frozenset[str]) -> bool:
    """Tell whether a Host header means this server. An address always does, as only a name can be rebound."""
    try:
        name = (urlsplit(f"//{host}").hostname or "").removesuffix(".")
        return "*" in names or (name != "" and name in names) or ipaddress.ip_address(name) is not None
    except ValueError:
        return False
