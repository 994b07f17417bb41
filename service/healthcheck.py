"""A container's health check: exits 0 if the server on this machine is ready. Its image has no curl."""

import http.client
import os
import socket
import sys

from twinfer.service.service_links import is_service_link


def is_ready() -> bool:
    given = os.environ.get("TWINFER_PORT")
    port = int(given) if given and not is_service_link("port", given) else 8000
    try:
        if os.environ.get("TWINFER_TLS_CERT"):  # it may want a client certificate, so listening has to do
            socket.create_connection(("127.0.0.1", port), timeout=4).close()
            return True
        connection = http.client.HTTPConnection("127.0.0.1", port, timeout=4)
        connection.request("GET", "/v2/health/ready")
        return connection.getresponse().status == 200
    except OSError:
        return False


if __name__ == "__main__":
    sys.exit(not is_ready())
