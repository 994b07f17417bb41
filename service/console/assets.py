"""The console's files, and those that installed packages ship for it."""

import re
import string
from functools import cache
from importlib.util import find_spec
from pathlib import Path

STATIC = Path(__file__).with_name("static")

_SHIPPED = {
    "plotly.js": ("plotly", "package_data/plotly.min.js"),
    "swagger-ui.js": ("fastapi_swagger", "resources/swagger-ui-bundle.js"),
    "swagger-ui.css": ("fastapi_swagger", "resources/swagger-ui.css"),
}
_EMPTY_SHEET = "'sha256-47DEQpj8HBSa+/TImW+5JCeuQeRkm5NMpJWZG3hSuFU='"
"""This is the hash of no text. Plotly adds an empty style element, and fills it through the CSSOM."""


@cache
def files() -> dict[str, Path]:
    shipped = {name: _folder_of(package) / place for name, (package, place) in _SHIPPED.items()}
    return {file.name: file for file in STATIC.iterdir() if file.suffix != ".html"} | shipped


def _folder_of(package: str) -> Path:
    """Return a package's folder without importing the package."""
    spec = find_spec(package)
    if spec is None or spec.origin is None:
        raise ModuleNotFoundError(f"the console needs the package {package}")
    return Path(spec.origin).parent


def policy(source: str, connect: str) -> str:
    """Return the Content-Security-Policy under which only `source` gives scripts and styles."""
    return (
        f"default-src 'none'; script-src {source}; style-src {source} {_EMPTY_SHEET}; img-src 'self' data: blob:; "
        f"connect-src {connect}; base-uri 'none'; form-action 'none'"
    )


def page(head: str) -> str:
    """Return the console's page, with these elements to load it."""
    template = string.Template((STATIC / "index.html").read_text(encoding="utf-8"))
    return template.substitute(head=_unwanted_sheets() + head)


@cache
def _unwanted_sheets() -> str:
    """Plotly injects the styles of its maps, which the policy forbids, unless an element already has their id."""
    ids = re.findall(rb'getElementById\("([0-9a-f]{64})"\)', files()["plotly.js"].read_bytes())
    return "".join(f'<template id="{found.decode()}"></template>' for found in ids)
