"""One cluster for all tests. Node a is the head. On node b, the device PLANTED has faults."""

import json
import os
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
from planting import FOLDER
from ray_nodes import RayNode, private_cluster
from server_process import Server

OLD_OPENVINO = Path(__file__).parents[2] / ".venv-ov2024/bin/python"
FAULTS = [{"layer": "bias2", "damage": "channel"}, {"layer": "Abs", "damage": "crash"}]


@pytest.fixture(scope="session")
def cluster():
    with private_cluster() as folder:
        (sound := folder / "sound.json").write_text("[]")
        (faulty := folder / "faulty.json").write_text(json.dumps(FAULTS))
        variables = {
            "PYTHONPATH": os.pathsep.join([str(FOLDER), str(Path(__file__).with_name("audit"))]),
            "HOSTS_NOTED_IN": str(folder / "hosts"),
            "TWINFER_PLANTED": str(sound),
        }
        with mock.patch.dict(os.environ, variables), RayNode("a", folder) as a:
            flags = "--join", a.address, "--environment", f"ov2024={OLD_OPENVINO}"
            with RayNode("b", folder, *flags, environment={"TWINFER_PLANTED": str(faulty)}) as b:
                yield SimpleNamespace(address=a.address, folder=folder, a=a, b=b)
        assert set((folder / "hosts").read_text().split()) <= {"127.0.0.1", "localhost", "::1"}


@pytest.fixture(scope="module")
def server(cluster, tmp_path_factory):
    models = tmp_path_factory.mktemp("server") / "models"
    with Server(models, "--ray", cluster.address, "--examples", "--device", "REF", patience=600) as running:
        yield running


@pytest.fixture
def client(server):
    return server.client
