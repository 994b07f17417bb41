"""With this folder on its path, a Python process notes every host that it looks up, connects to or sends to."""

import os
import sys


def _note(event, arguments):
    if event in ("socket.getaddrinfo", "socket.gethostbyname"):
        host = arguments[0]
    elif event in ("socket.connect", "socket.sendto") and isinstance(arguments[1], tuple):
        host = arguments[1][0]
    else:
        return
    with open(os.environ["HOSTS_NOTED_IN"], "a") as file:
        print(host, file=file)


sys.addaudithook(_note)
