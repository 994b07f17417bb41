"""The Ray Serve application."""

import itertools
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


def call_until_both_answer(client, route, call):
    """Ray's router goes by cached queue lengths, so no fixed number of calls is sure to reach both replicas.

    Each replica counts only its own replies. So once a scrape finds some of the calls but not all, both have answered.
    """
    made = itertools.count(1)

    def both_have_answered():
        call(total := next(made))
        found = re.search(rf'requests_total{{route="{route}",status="200"}} (\d+)', client.get("/metrics").text)
        return found and int(found[1]) < total

    until(both_have_answered)


def test_an_upload_through_one_replica_is_served_by_both(client):
    def add(n):
        assert data_of(infer(client, "add", tensor([n]))) == [n + 5]

    upload(client, "add", adder(5))
    call_until_both_answer(client, "infer", add)
    assert "there is no model" in refusal(infer(client, "absent", tensor([1])), 404)


def test_a_reply_has_its_requests_id_once(client):
    assert client.get("/v2", headers={"X-Request-ID": "mine"}).headers.get_list("X-Request-ID") == ["mine"]
    assert len(client.get("/v2/models/absent").headers.get_list("X-Request-ID")) == 1


def test_a_job_made_through_one_replica_is_seen_by_both(client):
    def list_jobs(_):
        assert [(listed["id"], listed["state"]) for listed in ok(client.get("/v2/jobs"))["jobs"]] == [
            (job["id"], "done")
        ]
        assert ok(client.get(f"/v2/jobs/{job['id']}"))["result"]["layers"] == ["bias2"]

    upload(client, "net", network(4))
    job = ok(client.post("/v2/models/net/triage", json={"devices": ["b/PLANTED"]}), 202)
    ended(client, job)
    call_until_both_answer(client, "list_jobs", list_jobs)


def test_a_sequence_keeps_its_state_whichever_replica_is_called(client):
    replies = [infer(client, "running-sum", tensor([2]), sequence_id="s", sequence_start=not n) for n in range(CALLS)]
    assert [data_of(reply) for reply in replies] == [[2 * n + 2] for n in range(CALLS)]
