"""The unary methods beside inference. Each takes its request, and returns its response in the form of JSON."""

from typing import Any

from twinfer.runtime.errors import InputError
from twinfer.service.core import Core
from twinfer.service.dataplane.metadata import describe_server
from twinfer.service.errors import NotFoundError, UnavailableError
from twinfer.service.grpc.protocol import INFERENCE, Message, read_parameters
from twinfer.service.models import describe
from twinfer.service.models.loading import load_model
from twinfer.service.models.model import Model

Document = dict[str, Any]


async def check_health(core: Core, request: Message) -> Document:
    if request.service not in ("", INFERENCE.full_name):
        raise NotFoundError(f"there is no service {request.service[:200]!r}")
    return {"status": "SERVING" if core.ready else "NOT_SERVING"}


async def check_server_live(core: Core, request: Message) -> Document:
    return {"live": True}


async def check_server_ready(core: Core, request: Message) -> Document:
    return {"ready": core.ready}


async def check_model_ready(core: Core, request: Message) -> Document:
    try:
        await _find_model(core, request)
    except (NotFoundError, UnavailableError):
        return {"ready": False}
    return {"ready": True}


async def get_server_metadata(core: Core, request: Message) -> Document:
    return describe_server().model_dump()


async def get_model_metadata(core: Core, request: Message) -> Document:
    model = await _find_model(core, request)
    return describe.metadata(model, core.repository.versions(model.name)).model_dump()


async def get_model_config(core: Core, request: Message) -> Document:
    return {"config": describe.triton_config(await _find_model(core, request))}


async def get_statistics(core: Core, request: Message) -> Document:
    if request.name:
        named = await _find_model(core, request)
        models = [named] if request.version else [x for x in core.repository.models() if x.name == named.name]
    else:
        models = core.repository.models()
    return {"model_stats": list(map(describe.triton_statistics, models))}


async def list_repository(core: Core, request: Message) -> Document:
    entries = describe.index(core.repository)
    return {"models": [entry.model_dump() for entry in entries if entry.state == "READY" or not request.ready]}


async def load(core: Core, request: Message) -> Document:
    name = request.model_name or request.repository_name
    parameters = read_parameters(request.parameters)
    config = parameters.pop("config", "")
    if not isinstance(config, str):
        raise InputError("parameter 'config' must be a string that holds JSON")
    await load_model(core.repository, core.store, name, config, parameters)
    return {"model_name": name, "isLoaded": True}


async def unload(core: Core, request: Message) -> Document:
    name = request.model_name or request.repository_name
    await core.repository.unload(name)
    return {"model_name": name, "isUnloaded": True}


async def _find_model(core: Core, request: Message) -> Model:
    return await core.repository.get(request.name, request.version or None)
