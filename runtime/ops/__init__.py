"""Op definitions, one family a module."""
