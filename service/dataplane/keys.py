"""API keys: who may call, and who may also manage models."""

import hmac
from collections.abc import Mapping

from pydantic import SecretStr

from twinfer.service.errors import ForbiddenError, UnauthorizedError
from twinfer.service.settings import Settings

Metadata = Mapping[bytes, bytes]
"""A request's headers or metadata are keyed by their names in lower case."""

_HOW = "send it as `Authorization: Bearer KEY` or `X-API-Key: KEY`"


class Keys:
    def __init__(self, settings: Settings) -> None:
        self._api_key = settings.api_key
        self._admin_key = settings.admin_key
        self.are_required = bool(settings.api_key)

    def require_caller(self, metadata: Metadata) -> None:
        """Raise unless the request may use the API, which either key allows."""
        if not self.are_required:
            return
        key = _find_key(metadata)
        if not (_matches(key, self._api_key) or _matches(key, self._admin_key)):
            raise UnauthorizedError("the API key is wrong" if key else f"this server needs an API key: {_HOW}")

    def require_admin(self, metadata: Metadata) -> None:
        """Raise unless the request may change what is served."""
        self.require_caller(metadata)
        if self._admin_key and not _matches(_find_key(metadata), self._admin_key):
            raise ForbiddenError(f"managing models needs the admin key: {_HOW}")


def _find_key(metadata: Metadata) -> bytes:
    scheme, _, token = metadata.get(b"authorization", b"").partition(b" ")
    return token.strip() if scheme.lower() == b"bearer" else metadata.get(b"x-api-key", b"")


def _matches(given: bytes, key: SecretStr | None) -> bool:
    return key is not None and bool(given) and hmac.compare_digest(given, key.get_secret_value().encode())
