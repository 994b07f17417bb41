"""The Ray Serve application."""

import re

import pytest
from planting import network
from ray_nodes import free_port
from server_process import Server, until
from serving import adder, data_of, ended, infer, ok, refusal, tensor, upload

CALLS = 40


@pytest.fixture(scope="module")
def server(cluster, tmp_path_factory):
    flags = "--ray", cluster.address, "--replicas", "2", "--port", free_port(), "--examples", "--device", "REF"
    with Server(tmp_path_factory.mktemp("replicas") / "models", *flags, patience=600) as running:
        yield running
        running.process.terminate()
        assert running.process.wait(120) == 0


def replies_by_replica(client, route):
    """Each replica keeps its own counts, and the time at which its process started tells them apart."""
    counts = {}

    def both_seen():
        text = client.get("/metrics").text
        found = re.search(rf'twinfer_http_requests_total{{route="{route}",status="200"}} (\d+)', text)
        counts[re.search(r"^process_start_time_seconds (.*)", text, re.M)[1]] = int(found[1]) if found else 0
        return len(counts) == 2

    until(both_seen)
    return list(counts.values())


def test_an_upload_through_one_replica_is_served_by_both(client):
    upload(client, "add", adder(5))
    assert [data_of(infer(client, "add", tensor([n]))) for n in range(CALLS)] == [[n + 5] for n in range(CALLS)]
    counts = replies_by_replica(client, "infer")
    assert sum(counts) == CALLS
    assert min(counts) > 0
    assert "there is no model" in refusal(infer(client, "absent", tensor([1])), 404)


def test_a_job_made_through_one_replica_is_seen_by_both(client):
    upload(client, "net", network(4))
    job = ok(client.post("/v2/models/net/triage", json={"devices": ["b/PLANTED"]}), 202)
    ended(client, job)
    assert [ok(client.get(f"/v2/jobs/{job['id']}"))["result"]["layers"] for _ in range(CALLS)] == [["bias2"]] * CALLS
    assert min(replies_by_replica(client, "get_job")) > 0


def test_a_sequence_keeps_its_state_whichever_replica_is_called(client):
    replies = [infer(client, "running-sum", tensor([2]), sequence_id="s", sequence_start=not n) for n in range(CALLS)]
    assert [data_of(reply) for reply in replies] == [[2 * n + 2] for n in range(CALLS)]
