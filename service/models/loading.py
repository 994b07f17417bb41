"""Triton's `load` call, whichever protocol brought it."""

import asyncio
import contextlib
from collections.abc import Mapping
from typing import Any

from twinfer.runtime.errors import ModelError
from twinfer.service import documents
from twinfer.service.models import describe, uploads
from twinfer.service.models.options import Options
from twinfer.service.models.repository import Repository
from twinfer.service.models.store import ModelStore
from twinfer.service.schemas.models import ModelMetadata


async def load_model(
    repository: Repository, store: ModelStore, name: str, config_text: str | None, parameters: Mapping[str, Any]
) -> ModelMetadata:
    """Serve a model that was unloaded, or with other options. Files among the parameters become new versions."""
    config = config_text.encode(errors="replace") if config_text else None
    options = Options.validate_new(documents.load(config, "the config"), "the config") if config else None
    versions = uploads.inline_versions(parameters)
    warnings = await _store_all(repository, store, name, versions, config)
    await repository.load(name, None if versions else options)
    metadata = describe.metadata(await repository.get(name), repository.versions(name))
    metadata.warnings += warnings
    return metadata


async def _store_all(
    repository: Repository, store: ModelStore, name: str, versions: uploads.InlineVersions, config: bytes | None
) -> list[str]:
    """Store the versions and return warnings. All are checked first, so that a refusal changes nothing."""
    warnings: list[str] = []
    with contextlib.ExitStack() as stack:
        folders = {number: stack.enter_context(store.staged()) for number in versions}
        for number, folder in folders.items():
            warnings += await asyncio.to_thread(uploads.write_inline, versions[number], config, folder)
        checked = [await repository.check(name, folder) for folder in folders.values()]
        for number, model in zip(versions, checked, strict=True):
            stored = await repository.add(model, at_least=number)
            if fault := repository.fault(name, stored.version):
                raise ModelError(f"version {stored.version} of {name!r} is stored, but not served: {fault}")
    return warnings
