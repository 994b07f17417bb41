"""`twinfer serve`."""

import inspect
from typing import Annotated, Any

from pydantic import ValidationError
from pydantic.fields import FieldInfo
from typer import Option

from twinfer.runtime.errors import InputError
from twinfer.service.cli import options
from twinfer.service.cli.workers import add_environments
from twinfer.service.settings import Settings


def serve(**flags: Any) -> None:
    """Serve models over HTTP and gRPC. Every option is also a variable: --api-key is TWINFER_API_KEY."""
    from twinfer.service import server

    if texts := flags.pop("environments"):
        if flags["ray"]:
            raise InputError("with --ray the devices are the nodes', so give --environment to `twinfer node`")
        add_environments(texts)
    try:
        settings = Settings(**{name: value for name, value in flags.items() if value not in (None, False)})
    except ValidationError as error:
        problems = (
            "".join(f"{_flag(str(name))}: " for name in problem["loc"][:1]) + problem["msg"]
            for problem in error.errors()
        )
        raise InputError("; ".join(problems).replace("Value error, ", "")) from None
    server.run(settings)


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _option(name: str, field: FieldInfo) -> inspect.Parameter:
    """Typer only collects the text. The settings convert it, as they do a variable's."""
    if name == "environments":  # it may be repeated, as in the other commands
        return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=options.Environments)
    kind, unset = (bool, False) if field.annotation is bool else (str | None, None)
    default = getattr(field.default, "human_readable", lambda: field.default)()
    described = Option(_flag(name), help=field.description, show_default=str(default) if default else False)
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=unset, annotation=Annotated[kind, described])


_options = [_option(name, field) for name, field in Settings.model_fields.items()]
serve.__dict__["__signature__"] = inspect.Signature(_options)
serve.__annotations__ = {option.name: option.annotation for option in _options}
