"""Which device holds each open sequence. It is an actor, as any replica may get a sequence's next call."""

from collections.abc import Hashable, Sequence
from typing import Any

import ray
from ray.exceptions import RayError

from twinfer.runtime.devices.catalog import DeviceId
from twinfer.runtime.errors import NodeLostError

_REMEMBERED = 100_000


class _Directory:
    def __init__(self) -> None:
        self._holders: dict[Hashable, DeviceId] = {}
        """The least recently used first."""

    def holder(self, key: Hashable, start: bool, best: DeviceId, present: Sequence[DeviceId]) -> DeviceId | None:
        holder = self._holders.pop(key, None)
        if start and holder not in present:
            holder = best
        if holder:
            self._holders[key] = holder
        if len(self._holders) > _REMEMBERED:
            del self._holders[next(iter(self._holders))]
        return holder


_DirectoryActor: Any = ray.remote(num_cpus=0, resources={"node:__internal_head__": 0.001})(_Directory)


class Sequences:
    def __init__(self, scope: str) -> None:
        self._named = _DirectoryActor.options(name=f"{scope}-sequences", get_if_exists=True)
        self._directory: Any = None

    async def holder(self, key: Hashable, start: bool, best: DeviceId, present: Sequence[DeviceId]) -> DeviceId | None:
        """A new sequence goes to `best`, unless one of its id was on a device that is `present`: it replaces that."""
        self._directory = self._directory or self._named.remote()
        try:
            return await self._directory.holder.remote(key, start, best, present)
        except RayError:
            self._directory = None
            raise NodeLostError("the record of open sequences was lost; start the sequence again") from None
