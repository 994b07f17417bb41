"""The directory of open sequences as an actor, since any replica may get a sequence's next step."""

from typing import Any

import ray
from ray.exceptions import RayError

from twinfer.runtime.errors import NodeLostError
from twinfer.service.dataplane.sequences import LocalDirectory, Owner, SequenceKey

_DirectoryActor: Any = ray.remote(num_cpus=0, resources={"node:__internal_head__": 0.001})(LocalDirectory)


class SharedDirectory:
    def __init__(self, scope: str) -> None:
        self._named = _DirectoryActor.options(name=f"{scope}-sequences", get_if_exists=True)
        self._actor: Any = None

    async def find(self, key: SequenceKey) -> Owner | None:
        return await self._ask("find", key)

    async def replace(self, key: SequenceKey, owner: Owner) -> Owner | None:
        return await self._ask("replace", key, owner)

    async def remove(self, key: SequenceKey, owner: Owner) -> None:
        await self._ask("remove", key, owner)

    async def _ask(self, method: str, *arguments: Any) -> Any:
        self._actor = self._actor or self._named.remote()
        try:
            return await getattr(self._actor, method).remote(*arguments)
        except RayError:
            self._actor = None
            raise NodeLostError("the record of open sequences was lost; start the sequence again") from None
