import io
import threading
import zipfile

from planting import network
from serving import ended, local_server, ok, refusal, until, upload

from twinfer.runtime.triage import TriageResult
from twinfer.service.jobs import Jobs


def test_a_triage_and_its_reproducer_survive_a_restart(plant, models):
    plant(("bias2", "zeros"))
    with local_server(models) as client:
        upload(client, "net", network(4))
        job = ended(client, ok(client.post("/v2/models/net/triage", json={"devices": ["planted"]}), 202))
    assert (job["state"], job["result"]["finding"], job["result"]["layers"]) == ("done", "op", ["bias2"])
    with local_server(models) as client:
        assert ok(client.get("/v2/jobs")) == {"jobs": [job]}
        names = zipfile.ZipFile(io.BytesIO(client.get(f"/v2/jobs/{job['id']}/repro.zip").content)).namelist()
        assert {"model.xml", "repro.py", "report.md", "inputs.npz", "expected.npz", "actual.npz"} <= set(names)
        assert client.delete(f"/v2/jobs/{job['id']}").status_code == 204
        assert "no job" in refusal(client.get(f"/v2/jobs/{job['id']}"), 404)


def test_bad_requests_make_no_job(client):
    upload(client, "net", network(1))
    for body, words in [
        ({"devices": ["CPU", "GPU"]}, "one device"),
        ({"devices": ["TPU"]}, "unknown device"),
        ({"devices": ["REF"], "baseline": "TPU"}, "unknown device"),
        ({"devices": ["REF"], "generate": {"shapes": {"x": [1]}}}, "rank"),
        ({"devices": ["REF"], "budget": 0}, "budget"),
    ]:
        assert words in refusal(client.post("/v2/models/net/triage", json=body))
    assert ok(client.get("/v2/jobs")) == {"jobs": []}
    assert "no job" in refusal(client.get("/v2/jobs/%2e%2e/repro.zip"), 404)


def test_a_job_that_finds_nothing_has_no_reproducer(client):
    upload(client, "net", network(1))
    job = ended(client, ok(client.post("/v2/models/net/triage", json={"devices": ["REF"]}), 202))
    assert job["result"]["finding"] == "none"
    assert "made none" in refusal(client.get(f"/v2/jobs/{job['id']}/repro.zip"), 404)


def test_another_replica_sees_progress_and_can_cancel(models):
    ours, theirs, go_on, steps = Jobs(models), Jobs(models), threading.Event(), []

    def work(control, bundle):
        control.progress("locating", 3)
        go_on.wait()
        try:
            control.progress("locating", 4)
        except Exception:
            steps.append("stopped")
            raise
        return TriageResult("none", [], "", "REF")

    job = ours.submit("net", 1, "REF", work)
    until(lambda: theirs.get(job.id).progress.trials == 3)
    assert (theirs.get(job.id).state, theirs.cancel(job.id).state) == ("running", "cancelled")
    go_on.set()
    assert until(lambda: steps) == ["stopped"]


def test_a_job_whose_server_was_killed_has_failed(models):
    """The record is in the stored format, which must stay readable."""
    (folder := models / ".jobs" / ("a" * 32)).mkdir(parents=True)
    (folder / "job.json").write_text(
        f'{{"id": "{folder.name}", "state": "running", "model_name": "net", "model_version": "1", "device": "GPU",'
        ' "created": 1.0, "progress": {"stage": "locating", "trials": 2}, "result": null, "error": null}'
    )
    job = Jobs(models).get(folder.name)
    assert (job.state, "stopped" in job.error) == ("failed", True)
