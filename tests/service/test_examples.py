"""The example models, and the OpenAPI page's requests for them."""

import json
import re

import numpy as np
from serving import adder, ended, files_of, local_server, ok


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


def prefilled_requests(document):
    """Each operation whose every required parameter has an example, as the page would send it."""
    for path, operations in document["paths"].items():
        for method, operation in operations.items():
            required = [given for given in operation.get("parameters", ()) if given.get("required")]
            examples = {
                given["name"]: given.get("example") or next(iter(given.get("examples", [0]))) for given in required
            }
            if all(examples.values()):
                content = operation.get("requestBody", {}).get("content", {})
                body = {"json": content["application/json"]["example"]} if "application/json" in content else {}
                if form := content.get("multipart/form-data"):
                    fields = form["schema"]["properties"]
                    body = {"files": {name: (None, field.get("example", "")) for name, field in fields.items()}}
                    body["files"] |= files_of(adder()) if "xml" in fields else {}
                yield method, path.format(**examples), body


def test_every_prefilled_request_works(models):
    """The server is quick on REF, so that stands in for the devices that the examples name."""
    with local_server(models, examples=True) as client:
        requests = list(prefilled_requests(ok(client.get("/openapi.json"))))
        assert len(requests) > 40
        assert not [path for method, path, _ in requests if method == "delete" or path.endswith("unload")]
        for method, path, body in requests:
            if "json" in body:
                body = {"json": json.loads(re.sub("[CG]PU", "REF", json.dumps(body["json"])))}
            elif "request" in body.get("files", ()):
                body["files"]["request"] = None, body["files"]["request"][1].replace("CPU", "REF")
            reply = client.request(method, path, **body)
            assert reply.is_success, (method, path, reply.text)
            if reply.status_code == 202:
                job = ended(client, reply.json())
                assert (job["state"], job["verdict"] or job["result"]["finding"]) in [
                    ("done", "match"),
                    ("done", "none"),
                ]
