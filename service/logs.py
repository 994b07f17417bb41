"""The server's log: one JSON object a line on standard error, with the id of the request that caused it."""

import json
import logging
import random
import re
from contextvars import ContextVar
from datetime import UTC, datetime

request_id: ContextVar[str | None] = ContextVar("request_id", default=None)
_HARMLESS_ID = re.compile(rb"[\w.:-]{1,128}")


def set_request_id(given: bytes | None) -> bytes:
    """Mark this task's log lines with the caller's id if that is harmless, or else with a new one, and return it."""
    identity = given if given and _HARMLESS_ID.fullmatch(given) else b"%016x" % random.getrandbits(64)
    request_id.set(identity.decode())
    return identity


class JsonFormatter(logging.Formatter):
    """A record's `fields`, passed in `extra`, become keys of the line."""

    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "message": record.getMessage(),
            "request_id": request_id.get(),
            **getattr(record, "fields", {}),
            "traceback": self.formatException(record.exc_info) if record.exc_info else None,
        }
        return json.dumps({key: value for key, value in line.items() if value is not None})


def configure(level: str) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(JsonFormatter())
    logging.basicConfig(handlers=[handler], level=logging.WARNING, force=True)
    logging.captureWarnings(True)
    ours = logging.getLogger("twinfer")
    ours.handlers.clear()
    ours.propagate = True
    ours.setLevel(level.upper())
