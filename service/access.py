"""Who may call: API keys, and the checks that keep a foreign web page from driving a local server."""

import hmac
import ipaddress
from collections.abc import Mapping
from functools import lru_cache
from urllib.parse import urlsplit

from fastapi import Request
from pydantic import SecretStr

from twinfer.service.errors import ForbiddenError, UnauthorizedError
from twinfer.service.settings import Settings

_HEALTH = ("/v2/health/live", "/v2/health/ready")
_GUARDED = ("/v1", "/v2", "/metrics")
"""The API. Pages and the OpenAPI document hold no data, and a browser must reach them to ask for the key."""

_HOW = "send it as `Authorization: Bearer KEY` or `X-API-Key: KEY`"


class Gate:
    def __init__(self, settings: Settings) -> None:
        self._api_key, self._admin_key = settings.api_key, settings.admin_key
        self._hosts = frozenset(["localhost", *(host.strip() for host in settings.allowed_hosts.lower().split(","))])

    def admit(self, path: str, headers: Mapping[bytes, bytes]) -> bool:
        """Raises unless the call may go on. True if it may also manage models."""
        if path in _HEALTH:
            return False
        host = headers.get(b"host", b"").decode("latin-1").lower()
        if (origin := headers.get(b"origin")) is not None:
            _check_origin(origin.decode("latin-1").lower(), host)
        # A page can point its own name at this machine, but it cannot know a key.
        if not self._api_key and not _is_ours(host, self._hosts):
            raise ForbiddenError(f"this server does not answer to Host {host[:100]!r}; add it to --allowed-hosts")
        if not (self._api_key or self._admin_key):
            return True
        key = _key_in(headers)
        if _matches(key, self._admin_key):
            return True
        if self._api_key and not _matches(key, self._api_key) and path.startswith(_GUARDED):
            raise UnauthorizedError("the API key is wrong" if key else f"this server needs an API key: {_HOW}")
        return not self._admin_key and _matches(key, self._api_key)


async def require_admin(request: Request) -> None:
    """A dependency of every route that changes what is served."""
    if not request.scope["twinfer.admin"]:
        raise ForbiddenError(f"managing models needs the admin key: {_HOW}")


def _check_origin(origin: str, host: str) -> None:
    if origin not in (f"http://{host}", f"https://{host}"):
        raise ForbiddenError(f"a page from Origin {origin[:100]!r} may not call this server")


@lru_cache(maxsize=64)
def _is_ours(host: str, names: frozenset[str]) -> bool:
    """An address always is: only a name can be rebound."""
    try:
        name = (urlsplit(f"//{host}").hostname or "").removesuffix(".")
        return "*" in names or (name != "" and name in names) or ipaddress.ip_address(name) is not None
    except ValueError:
        return False


def _key_in(headers: Mapping[bytes, bytes]) -> bytes:
    scheme, _, token = headers.get(b"authorization", b"").partition(b" ")
    return token.strip() if scheme.lower() == b"bearer" else headers.get(b"x-api-key", b"")


def _matches(given: bytes, key: SecretStr | None) -> bool:
    return key is not None and bool(given) and hmac.compare_digest(given, key.get_secret_value().encode())
