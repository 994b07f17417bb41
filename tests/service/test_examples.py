"""The example models, and the OpenAPI page's requests for them."""

import numpy as np
from serving import adder, ended, files_of, finished, local_server, ok


def names(client):
    return {model["name"] for model in ok(client.get("/v2/models"))["models"]}


def test_a_deleted_example_stays_away(models):
    with local_server(models, examples=True) as client:
        before = names(client)
        ok(client.delete("/v2/models/shift"))
        ok(client.delete("/v2/models/parrot/versions/1"))
    with local_server(models, examples=True) as client:
        assert before - names(client) == {"shift", "parrot"}
        assert {entry["state"] for entry in ok(client.post("/v2/repository/index"))} == {"READY"}


def test_the_text_examples_do_what_they_say(models):
    with local_server(models, examples=True) as client:
        asked = {"model": "parrot", "messages": [{"role": "user", "content": "Grüße!"}]}
        assert ok(client.post("/v1/chat/completions", json=asked))["choices"][0]["message"]["content"] == "Grüße!"
        reply = ok(client.post("/v1/embeddings", json={"model": "letter-counts", "input": "aab"}))
        assert np.allclose(sorted(reply["data"][0]["embedding"])[-4:], np.array([0, 1, 1, 2]) / 6**0.5)
        asked = {"model": "letter-overlap", "query": "cat", "documents": ["dog", "act", "cot"]}
        assert [result["index"] for result in ok(client.post("/v1/rerank", json=asked))["results"]] == [1, 2, 0]


def find_example(parameter):
    return parameter.get("example") or next((each["value"] for each in parameter.get("examples", {}).values()), None)


def prefilled_requests(document, job_id):
    """Each operation as the page would send it, but for those that wait for the user to say what they are for."""
    for path, operations in document["paths"].items():
        for method, operation in operations.items():
            content = operation.get("requestBody", {}).get("content", {})
            given = {each["name"]: find_example(each) for each in operation.get("parameters", ()) if each["required"]}
            body = {"json": content["application/json"]["example"]} if "application/json" in content else {}
            if form := content.get("multipart/form-data"):
                fields = form["schema"]["properties"]
                body = {"files": {name: (None, field.get("example", "")) for name, field in fields.items()}}
                body["files"] |= files_of(adder()) if "xml" in fields else {}
            if body and "id" in given:
                given["id"] = job_id
            if all(given.values()):
                yield method, path.format(**given), body


def test_every_prefilled_request_works(models):
    with local_server(models, examples=True) as client:
        diffed = finished(
            client, client.post("/v2/models/shift/diffs", files={"request": (None, '{"devices": ["REF"]}')})
        )
        requests = list(prefilled_requests(ok(client.get("/openapi.json")), diffed.rpartition("/")[2]))
        assert len(requests) > 40
        assert not [path for method, path, _ in requests if method == "delete" or path.endswith("unload")]
        for method, path, body in requests:
            reply = client.request(method, path, **body)
            assert reply.is_success, (method, path, reply.text)
            if reply.status_code == 202:
                job = ended(client, reply.json())
                assert job["verdict"] == "match" or (job["result"] and job["result"]["finding"] == "none"), job
