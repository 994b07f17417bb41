"""The web console: static files that use only the public API, and the same views in one file."""
