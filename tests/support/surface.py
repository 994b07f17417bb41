"""Everything that a user's program may rely on, one name a line."""

import importlib
import inspect
import tempfile
from pathlib import Path

import typer
from serving import local_server

import twinfer
from twinfer.service.cli import app

_FOR_DEVICES = {
    "twinfer.runtime.devices.base": ["Device", "DeviceInfo", "Executable", "Outcome"],
    "twinfer.runtime.ir.writer": ["write_model"],
}


def surface():
    return {*_library(), *_commands(), *_routes()}


def _library():
    for module, names in {"twinfer": twinfer.__all__, **_FOR_DEVICES}.items():
        for name in names:
            thing = getattr(importlib.import_module(module), name)
            yield f"python {module}.{name}"
            if not inspect.isclass(thing):
                yield from _parameters(f"{module}.{name}", thing)
                continue
            yield from (f"python {module}.{name}.{field}" for field in getattr(thing, "__dataclass_fields__", ()))
            for member, method in inspect.getmembers(thing, inspect.isfunction):
                if member == "__call__" or not member.startswith("_"):
                    yield from _parameters(f"{module}.{name}.{member}", method)


def _parameters(name, function):
    for position, parameter in enumerate(inspect.signature(function).parameters.values()):
        place = "keyword" if parameter.kind is parameter.KEYWORD_ONLY else position
        yield f"python {name} {place}: {parameter.name}"


def _commands():
    for name, command in typer.main.get_command(app).commands.items():
        yield f"command {name}"
        yield from (f"command {name} {flag}" for option in command.params for flag in option.opts if flag[0] == "-")


def _routes():
    with tempfile.TemporaryDirectory() as folder, local_server(Path(folder)) as client:
        document = client.get("/openapi.json").json()
    for path, operations in document["paths"].items():
        for method, operation in operations.items():
            yield f"route {method.upper()} {path}"
            queries = (given["name"] for given in operation.get("parameters", ()) if given["in"] == "query")
            yield from (f"route {method.upper()} {path} ?{name}" for name in queries)
    for name, schema in document["components"]["schemas"].items():
        if name.endswith(("Request", "Reply", "Parameters")):
            yield from (f"field {name}.{field}" for field in schema.get("properties", ()))
