"""`make record-release`: adds today's public names to surface.txt, and today's stored files as a new store-N.zip.

Run it when names are added or a stored format changes. Nothing that it has written is ever edited or removed.
"""

import json
import shutil
import tempfile
from pathlib import Path

import numpy as np
import pytest
from planting import large_angles, network, planter
from serving import files_of, finished, local_server, ok, tensor
from stateful import decoder
from surface import surface

HERE = Path(__file__).parent
INFER = {"inputs": [tensor(np.eye(2, 4).ravel().tolist(), "FP32", [2, 4])]}


def fill(client):
    """Stores one of everything, and gives the calls that read it back, as (method, path, body)."""
    config = json.dumps({"max_batch_size": 4, "dynamic_batching": {}, "target_device": "REF"})
    ok(client.post("/v2/models/net/versions", files=files_of(network(2, (2, 4)))), 201)
    ok(client.post("/v2/models/net/versions", files=files_of(network(1, (2, 4))) | {"config": config}), 201)
    request = {"request": (None, json.dumps({"devices": ["PLANTED"], **INFER}))}
    diff = finished(client, client.post("/v2/models/net/versions/1/diffs", files=request))
    triage = finished(client, client.post(f"{diff}/triage", json={"device": "PLANTED"}))
    probe = finished(client, client.post("/v2/probe", json={"device": "PLANTED", "ops": ["Tanh"], "types": ["f32"]}))
    views = [f"{diff}/diff/{view}?device=PLANTED&output=y0" for view in ("values", "heatmap", "histogram")]
    reads = ["/v2/models/net", "/v2/models/net/config", diff, f"{diff}/diff", *views, triage, probe, f"{probe}/probe"]
    runs = [("POST", f"/v2/models/net/versions/{version}/infer", INFER) for version in (1, 2)]
    return [*runs, *(("GET", path, None) for path in reads)]


def fill_follow_ups(client):
    """Stores a diff of several steps, a mend and the model that it wrote, and gives the calls that read them back."""

    def diff(name, graph, **request):
        ok(client.post(f"/v2/models/{name}/versions", files=files_of(graph)), 201)
        parts = {"request": (None, json.dumps({"devices": ["REF@bf16"], **request}))}
        return finished(client, client.post(f"/v2/models/{name}/diffs", files=parts))

    steps = diff("decoder", decoder(), steps=3, tolerance={"rtol": 1e-4, "atol": 1e-5})
    mend = finished(client, client.post(f"{diff('angles', large_angles())}/mend", json={"device": "REF@bf16"}))
    ok(client.post("/v2/models/mended/versions", files={"zip": client.get(f"{mend}/mended.zip").content}), 201)
    values = f"{steps}/diff/values?device=REF@bf16&output=y0"
    return [("GET", path, None) for path in (steps, f"{steps}/diff", values, mend, f"{mend}/mend", "/v2/models/mended")]


def main():
    listed = HERE / "surface.txt"
    known = listed.read_text().splitlines() if listed.exists() else []
    listed.write_text("".join(f"{line}\n" for line in sorted({*known, *surface()})))
    with tempfile.TemporaryDirectory() as scratch, pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr("platform.platform", lambda: "Linux")  # a report names its machine
        planter(monkeypatch, Path(scratch))(("Tanh", "channel"))
        with local_server((kept := Path(scratch, "kept")) / "models") as client:
            calls = [*fill(client), *fill_follow_ups(client)]
            answers = [[*call, ok(client.request(call[0], call[1], json=call[2]))] for call in calls]
        for *_, answer in answers:
            answer.pop("model_is_current", None)  # a copy of a model's files counts as their replacement
        (kept / "answers.json").write_text(json.dumps(answers, indent=1))
        shutil.make_archive(str(HERE / f"store-{len(list(HERE.glob('store-*.zip'))) + 1}"), "zip", kept)


if __name__ == "__main__":
    main()
