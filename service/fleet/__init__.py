"""The server over a Ray cluster. It is imported only with --ray."""

import twinfer.runtime.fleet  # noqa: F401  (it silences Ray before a module here can import it)
