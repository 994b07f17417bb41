"""Diffs and probes as jobs, and the views of what jobs have found."""

import io
import json
import zipfile

import numpy as np
import pytest
from building import layer, model
from planting import large_angles, network
from serving import ANY, adder, echo, files_of, finished, local_server, ok, refusal, tensor, upload

from twinfer.runtime.boundary import parameter
from twinfer.runtime.diff.views import Pair
from twinfer.runtime.dtypes import DType
from twinfer.runtime.errors import InputError
from twinfer.service import jobs


def start(client, name, files=(), **request):
    parts = [("request", (None, json.dumps({"devices": ["REF"], **request}))), *files]
    return client.post(f"/v2/models/{name}/diffs", files=parts)


def saved(save, *arrays, **named):
    save(buffer := io.BytesIO(), *arrays, **named)
    return buffer.getvalue()


def view(client, url, name, device="REF", **query):
    return client.get(f"{url}/diff/{name}", params={"device": device, "output": "y0", **query})


def test_a_heat_map_keeps_a_lone_error_however_large_the_output():
    expected = np.zeros((3, 1000, 600), np.float32)
    actual = expected.copy()
    actual[1, 999, 4], actual[2, 0, 0] = 0.5, np.nan
    pair = Pair(actual, expected, actual != expected)
    found = pair.heat_map("*,:,:")
    assert (found.rows.step, found.columns.step, np.shape(found.error)) == (8, 5, (125, 120))
    assert (found.error[124][0], found.error[0][0], np.sum(found.mismatched)) == (0.5, None, 2)
    assert pair.heat_map("1,998:,3:6").error == [[0, 0, 0], [0, 0.5, 0]]
    assert pair.heat_map("0:2,*,*").error == [[0, 0.5]]
    counts = pair.histogram()
    assert (counts.equal, counts.not_finite, sum(counts.mismatched), sum(counts.tolerated)) == (1799998, 1, 1, 0)


@pytest.mark.parametrize("text", ["", ":,:", ":,:,:", "2,:,:", "-1,:,:", "0,1:1,:", "0,a,:"])
def test_a_bad_slice_is_refused(text):
    with pytest.raises(InputError):
        Pair(*[np.zeros((2, 2, 2), bool)] * 3).heat_map(text)


@pytest.mark.parametrize(
    ("dtype", "given", "expected", "texts", "error"),
    [
        (DType.i64, -(2**63), 2**63 - 1, (str(-(2**63)), str(2**63 - 1)), 1.845e19),
        (DType.u64, 2**64 - 1, 2**64 - 2, (str(2**64 - 1), str(2**64 - 2)), 1),
        (DType.f32, 0.1, float("inf"), ("0.1", "inf"), None),
        (DType.bf16, 1.5, 3, ("1.5", "3.0"), 1.5),
        (DType.u4, 15, 3, ("15", "3"), 12),
        (DType.boolean, True, False, ("True", "False"), 1),
        (DType.string, "é", "e", ("é", "e"), 1),
    ],
)
def test_every_kind_of_value_is_shown_exactly(client, dtype, given, expected, texts, error):
    upload(client, "echo", echo(dtype, ()))
    files = [("input", json.dumps({"x": given})), ("expected", json.dumps({"y0": expected}))]
    url = finished(client, start(client, "echo", files))
    assert ok(view(client, url, "values"))["rows"] == [
        {"index": [], "actual": [texts[0]], "expected": texts[1], "wrong": [True]}
    ]
    assert ok(view(client, url, "heatmap"))["error"] == [[error]]
    assert ok(view(client, url, "histogram"))["equal"] == 0
    assert (
        ok(client.get(finished(client, client.post(f"{url}/triage", json={"device": "REF"}))))["result"]["depth"] == []
    )


def test_tensors_come_from_every_kind_of_file(client):
    a, b, c = (parameter(name, DType.i64, (1,)) for name in "abc")
    upload(client, "sum", model([a, b, c], layer("Add", layer("Multiply", a, b), c)))
    files = [
        ("input.2", saved(np.save, np.array([5], np.int8))),
        ("input", saved(np.savez, a=[3])),
        ("input", json.dumps({"inputs": [tensor([7], name="b")]})),
        ("expected", saved(np.save, [26])),
    ]
    summary = ok(client.get(finished(client, start(client, "sum", files)) + "/diff"))
    assert (summary["verdict"], summary["baseline"], summary["generated"]) == ("match", "expected", {})
    assert "give its position" in refusal(start(client, "sum", [("input", saved(np.save, [1]))]))


def test_bad_files_are_refused_before_there_is_a_job(models):
    with local_server(models, max_body=20_000) as client:
        upload(client, "add", adder())
        for part, content, words in [
            ("input", saved(np.save, [1, 2])[:-3], "not a whole"),
            ("input", saved(np.save, np.array([{}])), "not a whole"),
            ("input", saved(np.savez_compressed, x=np.zeros(10_000, int)), "--max-body"),
            ("input", saved(np.save, [0.5]), "cannot hold 0.5"),
            ("input", b"1,2", "not valid JSON"),
            ("input", b'{"z": [1]}', "no input 'z'"),
            ("input.1", saved(np.save, [1]), "only 1"),
            ("weights", b"", "no part"),
        ]:
            assert words in refusal(start(client, "add", [(part, content)]))
        assert "multipart" in refusal(client.post("/v2/models/add/diffs", json={}))
        assert "unknown device" in refusal(start(client, "add", devices=["TPU"]))
        assert "no op" in refusal(client.post("/v2/probe", json={"device": "REF", "ops": ["Nope"]}))
        assert ok(client.get("/v2/jobs")) == {"jobs": []}


def test_triage_of_a_diff_draws_a_fused_fault_without_undoing_it(plant, client):
    plant(("tanh2", "zeros", ["bias2"]))
    upload(client, "net", network(4))
    diffed = finished(client, start(client, "net", devices=["PLANTED"]))
    url = finished(client, client.post(f"{diffed}/triage", json={"device": "PLANTED"}))
    depth = ok(client.get(url))["result"]["depth"]
    assert next(point["layer"] for point in depth if not point["match"]) == "tanh2"
    (drawing,) = ok(client.get(f"{url}/graph"))["drawings"]
    boxes = {box["name"]: box for box in drawing["boxes"]}
    assert {name for name, box in boxes.items() if box["faulty"]} == {"bias2", "tanh2"}
    assert boxes["product2"]["y"] < boxes["bias2"]["y"] < boxes["tanh2"]["y"]
    assert "tanh0" not in boxes
    bundle = zipfile.ZipFile(io.BytesIO(client.get(f"{url}/repro.zip").content))
    assert client.get(f"{url}/report.md").content == bundle.read("report.md")
    assert "no folder" in refusal(client.get(f"{url}/repro.zip", params={"folder": ".."}), 404)
    assert "it is a triage" in refusal(client.get(f"{url}/diff"), 404)
    assert "compared no output" in refusal(view(client, diffed, "values", device="CPU"), 404)


def test_a_diff_is_not_triaged_on_another_model_of_the_same_name(client):
    upload(client, "add", adder(1))
    url = finished(client, start(client, "add"))
    client.delete("/v2/models/add")
    upload(client, "add", adder(2))
    assert "replaced" in refusal(client.post(f"{url}/triage", json={"device": "REF"}), 409)


def test_old_diffs_make_room_and_triages_stay(client, monkeypatch):
    monkeypatch.setitem(jobs.MAX_KEPT, "diff", 1)
    upload(client, "add", adder())
    triaged = finished(client, client.post("/v2/models/add/triage", json={"devices": ["REF"]}))
    diffs = [finished(client, start(client, "add")) for _ in range(3)]
    assert [client.get(url).status_code for url in (triaged, diffs[0], diffs[2])] == [200, 404, 200]


def test_triage_of_a_diff_keeps_its_expected_outputs(client):
    upload(client, "add", adder(1))
    diffed = finished(client, start(client, "add", inputs=[tensor([1])], expected=[tensor([5], name="y0")]))
    result = ok(client.get(finished(client, client.post(f"{diffed}/triage", json={"device": "REF"}))))["result"]
    assert (result["finding"], result["outlier"]) == ("none", "expected")


@pytest.mark.parametrize("part", ["input", "input.0", "expected"])
def test_a_file_without_tensors_is_refused_by_name(client, part):
    upload(client, "add", adder())
    for content in (b"", b"{}", saved(np.savez), b'{"inputs": [], "outputs": []}'):
        assert refusal(start(client, "add", [(part, ("mine.dat", content))])).startswith("mine.dat: the file ")
    finished(client, start(client, "add", [(part, (None, ""))]))  # a form's blank field is no file


def test_two_files_for_one_tensor_are_refused(client):
    upload(client, "add", adder())
    for part in ("input.0", "expected.0"):
        files = [(part, (name, saved(np.save, [1]))) for name in ("a.npy", "b.npy")]
        assert refusal(start(client, "add", files)).startswith("b.npy: ")


def test_values_keep_to_a_slice_and_start_at_an_index(client):
    upload(client, "echo", echo(DType.f32, (3, 4, 2)))
    given = np.arange(24, dtype=np.float32).reshape(3, 4, 2)
    expected = np.where(given % 5 == 0, -1, given)
    url = finished(
        client, start(client, "echo", [("input", saved(np.save, given)), ("expected", saved(np.save, expected))])
    )

    def page(**query):
        found = ok(view(client, url, "values", count=3, **query))
        return found["total"], found["start"], [row["actual"][0] for row in found["rows"]]

    assert page(slice="1,1:3,:") == (4, 0, ["10.0", "11.0", "12.0"])
    assert page(slice="*,:,1", mismatched=True) == (2, 0, ["5.0", "15.0"])
    assert page(index="[2, 0, 1]") == (24, 17, ["17.0", "18.0", "19.0"])
    assert page(index="1,0,0", mismatched=True) == (5, 2, ["10.0", "15.0", "20.0"])
    assert page(index="1,0,1", slice=":,2:,0") == (6, 2, ["12.0", "14.0", "20.0"])
    assert page(index="2,3", slice="2,:,:", pairs=True) == (4, 3, ["(22.0, 23.0)"])
    for index in ("1,1", "3,0,0", "-1,0,0"):
        assert "shape [3, 4, 2]" in refusal(view(client, url, "values", index=index))


def test_a_job_remembers_its_request_and_knows_its_model(client):
    upload(client, "add", adder(1))
    diffed = finished(
        client, start(client, "add", [("expected", ("y.npy", saved(np.save, [2])))], inputs=[tensor([1])])
    )
    triaged = finished(client, client.post(f"{diffed}/triage", json={"device": "REF"}))
    job = ok(client.get(triaged))
    assert (job["request"]["devices"], job["brought"], job["model_is_current"]) == (["REF"], ["y.npy", "x"], True)
    assert diffed.endswith(job["origin"])
    client.delete("/v2/models/add")
    upload(client, "add", adder(2))
    assert [job["model_is_current"] for job in ok(client.get("/v2/jobs"))["jobs"]] == [False, False]


def test_a_diffs_baseline_can_be_triaged(plant, client):
    plant(("tanh0", "scale"))
    upload(client, "net", network(1))
    diffed = finished(client, start(client, "net", baseline="PLANTED"))
    result = ok(client.get(finished(client, client.post(f"{diffed}/triage", json={"device": "PLANTED"}))))["result"]
    assert (result["finding"], result["layers"], result["outlier"]) == ("op", ["tanh0"], "device")


@pytest.mark.parametrize("config", [{}, {"shape": "(2,64)"}])
def test_a_mend_of_a_diff_gives_a_model_that_matches(client, config):
    upload(client, "angles", large_angles(), **config)
    diffed = finished(client, start(client, "angles", devices=["REF@bf16"]))
    url = finished(client, client.post(f"{diffed}/mend", json={"device": "REF@bf16"}))
    result = ok(client.get(f"{url}/mend"))
    assert (result["outcome"], "angles" in result["keep_in_f32"]) == ("mended", True)
    stored = ok(client.post("/v2/models/mended/versions", files={"zip": client.get(f"{url}/mended.zip").content}), 201)
    assert stored["inputs"][0]["shape"] == [2 if config else 4, 64]
    verdicts = [finished(client, start(client, name, devices=["REF@bf16"])) for name in ("angles", "mended")]
    assert [ok(client.get(job))["verdict"] for job in verdicts] == ["mismatch", "match"]


def test_a_preview_generates_what_is_left_out_and_names_classes(client):
    a, b = parameter("a", DType.u64, (ANY,)), parameter("b", DType.f32, (3,))
    files = files_of(model([a, b], a, layer("Log", b))) | {"labels": b"cat\ndog\nowl"}
    ok(client.post("/v2/models/two/versions", files=files), 201)
    request = ("request", (None, json.dumps({"generate": {"shapes": {"a": [70]}}})))
    reply = ok(client.post("/v2/models/two/preview", files=[request, ("input", b'{"b": [1, 0, 1]}')]))
    wide, logs = reply["outputs"]
    assert (reply["device"], reply["generated"], len(wide["values"])) == ("REF", {"a": [70]}, 64)
    assert (logs["values"], logs["minimum"], logs["not_finite"]) == (["0.0", "-inf", "0.0"], "0.0", 1)
    assert logs["classes"] == ["0.0:0:cat", "0.0:2:owl", "-inf:1:dog"]
    reply = ok(client.post("/v2/models/two/preview", files=[("input", json.dumps({"a": [2**64 - 1, 1]}))]))
    assert reply["outputs"][0]["maximum"] == str(2**64 - 1)
