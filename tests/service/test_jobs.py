import contextlib
import errno
import io
import json
import os
import resource
import shutil
import threading
import zipfile

import pytest
from planting import network
from serving import adder, ended, finished, local_server, ok, refusal, until, upload

from twinfer.runtime.triage import TriageResult
from twinfer.service.errors import NotFoundError, UnavailableError
from twinfer.service.jobs import BUNDLE, Jobs
from twinfer.service.jobs.folder import Claim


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
    (folder / "actual0-0.npy").write_bytes(b"half")
    (litter := folder.with_name("b" * 32 + ".deleted")).mkdir()
    with local_server(models) as client:
        job = ok(client.get(f"/v2/jobs/{folder.name}"))
    assert (job["state"], "stopped" in job["error"]) == ("failed", True)
    assert (os.listdir(folder), litter.exists()) == (["job.json"], False)


@contextlib.contextmanager
def limited(kind, value):
    before = resource.getrlimit(kind)
    resource.setrlimit(kind, (value, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(kind, before)


def start_diff(client, length=4):
    asked = {"devices": ["REF@f16"], "generate": {"shapes": {"x": [length]}}}
    return client.post("/v2/models/add/diffs", files={"request": (None, json.dumps(asked))})


def test_a_job_that_the_disk_refuses_says_so_and_frees_it(client, models):
    upload(client, "add", adder())
    with limited(resource.RLIMIT_FSIZE, 4 << 20):
        job = ended(client, ok(start_diff(client, 600_000), 202))
    assert (job["state"], job["error"]) == ("failed", "the server's system reported: File too large")
    until(lambda: os.listdir(models / ".jobs" / job["id"]) == ["job.json"])


def test_an_ending_that_the_disk_refuses_is_reported_and_written_later(models, monkeypatch):
    ours, theirs, write, go_on = Jobs(models), Jobs(models), Claim.write, threading.Event()

    def refuse(*_, **__):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    job = ours.submit("net", 1, "REF", lambda *_: go_on.wait() and "match", "diff")
    monkeypatch.setattr(Claim, "write", refuse)
    go_on.set()
    until(lambda: ours.get(job.id).is_over)
    assert (ours.get(job.id).verdict, theirs.get(job.id).is_over) == ("match", False)
    with pytest.raises(OSError, match="No space"):
        ours.submit("net", 1, "REF", lambda *_: "match")
    assert os.listdir(models / ".jobs") == [job.id]
    monkeypatch.setattr(Claim, "write", write)
    until(lambda: theirs.get(job.id).is_over)
    assert theirs.get(job.id).verdict == "match"


@pytest.mark.parametrize("by_another_replica", [False, True])
def test_a_deleted_job_stays_deleted_though_its_work_makes_the_folder_anew(models, by_another_replica):
    ours, started, go_on = Jobs(models), threading.Event(), threading.Event()

    def work(control, folder):
        started.set()
        go_on.wait()
        (folder / BUNDLE).mkdir(parents=True)
        return "match"

    job = ours.submit("net", 1, "REF", work)
    started.wait()
    (Jobs(models) if by_another_replica else ours).delete(job.id)
    go_on.set()
    later = ours.submit("net", 1, "REF", lambda *_: "match")
    until(lambda: ours.get(later.id).is_over)
    assert os.listdir(models / ".jobs") == [later.id]
    with pytest.raises(NotFoundError):
        ours.get(job.id)


def test_having_no_descriptors_is_not_taken_for_having_no_jobs(models):
    jobs = Jobs(models)
    job = jobs.submit("net", 1, "REF", lambda *_: "match")
    until(lambda: Jobs(models).get(job.id).is_over)
    for call in (jobs.all, lambda: jobs.get(job.id), lambda: jobs.delete(job.id)):
        with pytest.raises(UnavailableError, match="Too many open files"), limited(resource.RLIMIT_NOFILE, 0):
            call()
    assert [(found.id, found.state) for found in jobs.all()] == [(job.id, "done")]


def test_a_damaged_job_affects_only_itself(client, models):
    upload(client, "add", adder())
    whole = finished(client, start_diff(client))
    original = until(lambda: [job for job in Jobs(models).all() if job.is_over])[0].id

    def copy_with(letter, name, content):
        folder = shutil.copytree(models / ".jobs" / original, models / ".jobs" / (letter * 32))
        (folder / name).write_bytes(content)
        return f"/v2/jobs/{folder.name}"

    no_record = copy_with("a", "job.json", b'{"id": "\xff')
    assert "damaged" in ok(client.get(no_record))["error"]
    no_summary = copy_with("b", "diff.json", b"{")
    assert "damaged" in refusal(client.get(f"{no_summary}/diff"), 409)
    no_tensor = copy_with("c", "baseline-0.npy", b"")
    asked = {"device": "REF@f16", "output": ok(client.get(f"{whole}/diff"))["outputs"][0]["name"]}
    assert "damaged" in refusal(client.get(f"{no_tensor}/diff/histogram", params=asked), 409)
    no_bundle = copy_with("d", "repro.zip", b"PK")
    assert "damaged" in refusal(client.get(f"{no_bundle}/repro.zip"), 409)
    (models / ".jobs" / ("e" * 32)).write_text("not a folder")

    finished(client, start_diff(client))
    assert len({job["id"] for job in ok(client.get("/v2/jobs"))["jobs"]}) == 6
    assert {client.delete(url).status_code for url in (no_record, no_summary, no_tensor, no_bundle)} == {204}
    assert len(ok(client.get("/v2/jobs"))["jobs"]) == 2
    ok(client.get(f"{whole}/diff/histogram", params=asked))
