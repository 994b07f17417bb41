"""The nodes of a Ray cluster and their devices, followed as they join and leave."""

from __future__ import annotations

import contextlib
import logging
import re
import socket
import threading
import uuid
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import ray
from ray._private.authentication.authentication_token_setup import ensure_token_if_auth_enabled
from ray.exceptions import AuthenticationError

from twinfer.runtime.devices.base import DeviceInfo
from twinfer.runtime.devices.catalog import DeviceId
from twinfer.runtime.errors import InputError, NodeLostError, TwinferError
from twinfer.runtime.fleet import NAME_LABEL, QUIET
from twinfer.runtime.fleet.agent import WorkerSpec
from twinfer.runtime.fleet.node import Node
from twinfer.runtime.fleet.transport import RayTransport
from twinfer.runtime.workers import Listing, Transport

_POLL_SECONDS = 1.0
_SURVEY_SECONDS = 300.0

logger = logging.getLogger(__name__)


def require_listener(address: str) -> None:
    """Raise unless something listens there. Ray would retry for minutes, or take "local" as an order to start."""
    host, _, port = address.rpartition(":")
    if not (host and port.isdecimal() and int(port) < 1 << 16) or "/" in host:
        raise InputError(f"a cluster's address is HOST:PORT, not {address!r}")
    try:
        socket.create_connection((host.strip("[]"), int(port)), timeout=10).close()
    except OSError as error:
        raise InputError(f"no cluster answers at {address}: {error.strerror or error}") from None


def require_token(create: bool = False) -> None:
    try:
        ensure_token_if_auth_enabled(create_token_if_missing=create)
    except AuthenticationError:
        raise InputError(
            "the cluster needs its token: set RAY_AUTH_TOKEN, or copy the head's ~/.ray/auth_token"
        ) from None


@contextlib.contextmanager
def connected(address: str) -> Iterator[None]:
    """Connect Ray to a cluster. This machine must itself be one of the cluster's nodes."""
    require_listener(address)
    require_token()
    try:
        ray.init(address, log_to_driver=False, logging_level=logging.ERROR, runtime_env={"env_vars": QUIET})
    except (AuthenticationError, ConnectionError, RuntimeError) as error:
        raise InputError(f"cannot join {address}; does `twinfer node` run on this machine? {error}") from None
    try:
        yield
    finally:
        ray.shutdown()


@contextlib.contextmanager
def joined(address: str) -> Iterator[Cluster]:
    with connected(address), contextlib.closing(Cluster()) as cluster:
        yield cluster


@dataclass
class _Member:
    node: Node
    listing: Listing | None = None
    surveyed: threading.Event = field(default_factory=threading.Event)
    spread: list[tuple[DeviceId, bool]] = field(default_factory=list)
    """These are the devices of its default environment, each with whether it is emulated."""


class Cluster:
    """Ray is connected already. Clusters made with one `scope` share their agents, and so their serving workers."""

    def __init__(self, scope: str | None = None) -> None:
        self.scope = scope or uuid.uuid4().hex
        self._members: dict[str, _Member] = {}
        self._departed: set[str] = set()
        self._closed = threading.Event()
        self._update_members()
        self._first_surveys = [member.surveyed for member in self._members.values()]
        self._watcher = threading.Thread(target=self._watch, daemon=True)
        self._watcher.start()

    def close(self) -> None:
        """End its threads. Ray ends the whole process if one of them calls it after it has been shut down."""
        self._closed.set()
        self._watcher.join(10)
        for member in self._members.values():
            member.node.lost = True
        for member in self._members.values():
            member.surveyed.wait(10)

    def wait_for_surveys(self) -> None:
        """Wait until the nodes that were there at the start are surveyed. One that joins later holds up nothing."""
        for surveyed in self._first_surveys:
            surveyed.wait()

    def listing(self) -> Listing:
        members = sorted(self._members.items())
        unavailable = dict.fromkeys(sorted(self._departed), "the node was lost")
        devices: list[DeviceInfo] = []
        for name, member in members:
            if member.node.lost or member.listing is None:
                unavailable[name] = "the node was lost" if member.node.lost else "its devices are being listed"
            else:
                devices += member.listing.devices
                unavailable |= member.listing.unavailable
        return Listing(tuple(devices), unavailable)

    def like(self, wanted: DeviceId) -> list[DeviceId]:
        """Return the devices that an id stands for. Emulated ones count only if there is no real one."""
        if wanted.site:
            return [wanted]
        found = [
            (device.configured_like(wanted), emulated)
            for member in self._members.values()
            if not member.node.lost
            for device, emulated in member.spread
            if f"{device.local.name}.".startswith(f"{wanted.name}.")
        ]
        if found:
            return [device for device, emulated in found if not emulated] or [device for device, _ in found]
        if any(member.node.lost or member.listing is None for member in self._members.values()):
            raise NodeLostError(f"no node that is ready has a device {wanted.name}")
        raise InputError(f"no node has a device {wanted.name}")

    def transport(self, device: DeviceId, grace: float, shared: bool, memory_budget: int | None = None) -> Transport:
        name, _, environment = device.site.partition("+")
        if (member := self._members.get(name)) is None:
            if name in self._departed:
                raise NodeLostError(f"node {name!r} was lost")
            raise InputError(f"there is no node {name!r}; the nodes are {', '.join(sorted(self._members))}")
        spec = WorkerSpec(device.name if shared else uuid.uuid4().hex, environment, grace, memory_budget)
        return RayTransport(member.node, device, spec, shared)

    def _watch(self) -> None:
        while not self._closed.wait(_POLL_SECONDS):
            try:
                self._update_members()
            except Exception as error:  # Ray has no one type for a head that does not answer
                logger.warning("the cluster's nodes cannot be listed: %s", error)

    def _update_members(self) -> None:
        """Update the members. They are replaced whole, so that other threads need no lock."""
        records = ray.nodes()
        living = _by_name([record for record in records if record["Alive"]])
        members = {}
        for name, member in self._members.items():
            member.node.lost |= living.get(name) != member.node.ray_id
            if not member.node.lost:
                members[name] = member
        for name in living.keys() - members.keys():
            members[name] = _Member(Node(name, living[name], self.scope))
            threading.Thread(target=_survey, args=[members[name]], daemon=True).start()
        self._members, self._departed = members, set(map(_name_of, records)) - living.keys()


def _name_of(record: dict[str, Any]) -> str:
    given = record["Labels"].get(NAME_LABEL) or record["NodeManagerHostname"]
    return re.sub("[^a-z0-9]+", "-", given.lower())[:54].strip("-") or "node"


def _by_name(records: list[dict[str, Any]]) -> dict[str, str]:
    """Return Ray's id for each node. Nodes that share a name are told apart by it, so none passes for another."""
    names = [_name_of(record) for record in records]
    return {
        name if names.count(name) == 1 else f"{name}-{record['NodeID'][:8]}": record["NodeID"]
        for name, record in zip(names, records, strict=True)
    }


def _survey(member: _Member) -> None:
    try:
        listing = member.node.ask("survey", member.node.name, seconds=_SURVEY_SECONDS)
        ids = [(DeviceId.parse(info.id), info.emulated) for info in listing.devices]
        member.spread = [(device, emulated) for device, emulated in ids if device.site == member.node.name]
        member.listing = listing
    except TwinferError as error:
        member.listing = Listing((), {member.node.name: str(error)})
    finally:
        member.surveyed.set()
