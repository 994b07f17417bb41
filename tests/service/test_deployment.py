"""The Docker files and the pins, checked as text: the tests cannot count on a Docker engine."""

import importlib.util
import json
import re
import tomllib
from pathlib import Path

import pytest
import yaml
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from twinfer.service.settings import Settings

ROOT = Path(__file__).parents[2]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
INSTRUCTIONS = re.findall(r"^([A-Z]+) (.*)", (ROOT / "Dockerfile").read_text().replace("\\\n", " "), re.MULTILINE)
FINAL = dict(INSTRUCTIONS)
ENVIRONMENT = dict(pair.split("=", 1) for pair in FINAL["ENV"].split())
COMPOSE = yaml.safe_load((ROOT / "docker-compose.yml").read_text())
SERVERS = {name: service for name, service in COMPOSE["services"].items() if name != "node"}


def test_the_image_is_built_from_every_source_folder():
    copied = {
        source for kind, text in INSTRUCTIONS if kind == "COPY" and "--from" not in text for source in text.split()[:-1]
    }
    linked = {path.resolve().name for path in (ROOT / "src/twinfer").iterdir() if path.is_symlink()}
    assert linked == {"kernels", "runtime", "service"}
    assert copied >= {"pyproject.toml", "src", *linked}
    assert all((ROOT / source).exists() for source in copied)
    assert {f"!{source}" for source in copied} <= set((ROOT / ".dockerignore").read_text().split())


def test_the_image_runs_as_a_user_who_owns_its_volumes():
    assert f"useradd --uid {FINAL['USER']} " in FINAL["RUN"]
    assert int(FINAL["USER"]) > 0
    volumes = json.loads(FINAL["VOLUME"])
    assert volumes == [ENVIRONMENT["TWINFER_MODELS"], ENVIRONMENT["TWINFER_CACHE"]]
    assert f"-o twinfer {' '.join(volumes)}" in FINAL["RUN"]


def test_the_image_has_a_health_check_and_starts_the_server():
    assert importlib.util.find_spec(json.loads(FINAL["HEALTHCHECK"].partition("CMD")[2])[-1])
    assert json.loads(FINAL["ENTRYPOINT"]) + json.loads(FINAL["CMD"]) == [*PROJECT["project"]["scripts"], "serve"]


@pytest.mark.parametrize("service", SERVERS.values(), ids=SERVERS)
def test_compose_keeps_models_and_publishes_on_loopback_only(service):
    assert f"models:{ENVIRONMENT['TWINFER_MODELS']}" in service["volumes"]
    assert all(port.startswith("127.0.0.1:") for port in service["ports"])
    listened_on = [ENVIRONMENT["TWINFER_PORT"], ENVIRONMENT["TWINFER_GRPC_PORT"]]
    assert [port.rpartition(":")[2] for port in service["ports"]] == listened_on
    variables = {
        name.removeprefix("TWINFER_").lower() for name in (*service["environment"], *ENVIRONMENT) if "TWINFER" in name
    }
    assert "api_key" in variables
    assert variables <= {*Settings.model_fields, "cache"}


def test_compose_has_a_gpu_profile():
    service = COMPOSE["services"]["twinfer-gpu"]
    assert service["profiles"] == ["gpu"]
    assert service["deploy"]["resources"]["reservations"]["devices"][0]["capabilities"] == ["gpu"]


def test_the_image_and_compose_reach_an_intel_gpu():
    installed = {word for kind, text in INSTRUCTIONS if kind == "RUN" for word in re.findall(r"[\w-]+", text)}
    assert installed >= {"intel-opencl-icd", "binutils", "libc6-dev", "libgcc-12-dev"}
    assert FINAL["FROM"].endswith("bookworm")  # which those packages are in
    service = COMPOSE["services"]["twinfer-intel"]
    assert service["devices"] == ["/dev/dri:/dev/dri"]
    assert "RENDER_GID" in service["group_add"][0]


def test_compose_has_a_cluster_profile_that_publishes_none_of_rays_ports():
    head, node = COMPOSE["services"]["head"], COMPOSE["services"]["node"]
    assert head["profiles"] == node["profiles"] == ["cluster"]
    assert head["build"]["args"]["EXTRAS"].strip("[]") in PROJECT["project"]["optional-dependencies"]
    assert [port.rpartition(":")[2] for port in head["ports"]] == FINAL["EXPOSE"].split()
    assert "ports" not in node


def test_a_node_waits_for_the_head_and_stops_before_docker_would_kill_it():
    node = COMPOSE["services"]["node"]
    assert node["depends_on"] == {"head": {"condition": "service_healthy"}}
    assert node["environment"]["RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S"] < 10


def test_every_dependency_is_pinned_to_a_version_that_it_admits():
    pins = dict(line.split("==") for line in (ROOT / "constraints.txt").read_text().splitlines())
    pins = {canonicalize_name(name): version for name, version in pins.items()}
    for requirement in map(Requirement, PROJECT["project"]["dependencies"]):
        assert pins[canonicalize_name(requirement.name)] in requirement.specifier
