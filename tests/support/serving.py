"""A server in this process, models to give it, and short ways to call it."""

import contextlib
import json
import tempfile
from pathlib import Path

from building import layer, model
from fastapi.testclient import TestClient
from server_process import until

from twinfer.runtime.boundary import constant, parameter
from twinfer.runtime.dtypes import DType
from twinfer.runtime.graph import Extent, Node, Value
from twinfer.runtime.ir.writer import write_model
from twinfer.runtime.ops.control.bodies import body_of
from twinfer.runtime.ops.control.loops import BodyInput, BodyOutput, Loop
from twinfer.runtime.workers import DisposableWorkers, LocalTransport, ServingWorkers
from twinfer.service.core import Core
from twinfer.service.http.app import create_app
from twinfer.service.settings import Settings

ANY = Extent()


@contextlib.contextmanager
def local_server(models, transport=LocalTransport, **settings):
    """A client of a server whose devices run in this process. It looks at the disk only when a call makes it."""
    settings = Settings(**{"models": models, "device": "REF", "poll_interval": 3600, **settings})
    core = Core(settings, ServingWorkers(transport), DisposableWorkers(LocalTransport))
    with TestClient(create_app(core), base_url="http://localhost") as client:
        client.core = core
        until(lambda: core.ready)
        yield client


def adder(amount=1, shape=(ANY,), dtype=DType.i64):
    """y0 = x + amount."""
    x = parameter("x", dtype, shape)
    return model([x], layer("Add", x, constant("amount", amount, dtype)))


def counter():
    """Counts to its input, or for ever."""
    limit, count = parameter("x", DType.i64, (1,)), parameter("count", DType.i64, (1,))
    body = body_of([count], [layer("Add", count, 1), constant("go on", True, DType.boolean)])
    loop = Loop(body=body, inputs=(BodyInput(2, carried=0),), outputs=(BodyOutput(0),), condition=1)
    operands = limit, constant("begin", True, DType.boolean), constant("zero", [0])
    return model([limit], Value(Node("loop", loop, operands)))


def echo(dtype, shape=None):
    x = parameter("x", dtype, shape)
    return model([x], x)


def files_of(graph):
    with tempfile.TemporaryDirectory() as folder:
        write_model(graph, Path(folder, "model.xml"))
        return {file.suffix[1:]: file.read_bytes() for file in Path(folder).iterdir()}


def place(graph, folder, stem="model"):
    folder.mkdir(parents=True, exist_ok=True)
    write_model(graph, folder / f"{stem}.xml")


def upload(client, name, graph, **config):
    parts = files_of(graph) | ({"config": json.dumps(config).encode()} if config else {})
    return ok(client.post(f"/v2/models/{name}/versions", files=parts), 201)


def tensor(data, datatype="INT64", shape=None, name="x"):
    return {"name": name, "datatype": datatype, "shape": [len(data)] if shape is None else shape, "data": data}


def infer(client, name, *inputs, outputs=None, **parameters):
    return client.post(
        f"/v2/models/{name}/infer", json={"inputs": inputs, "outputs": outputs, "parameters": parameters}
    )


def ok(reply, status=200):
    assert reply.status_code == status, reply.text
    return reply.json()


def ended(client, job):
    """The job, once it is over."""
    return until(lambda: (now := ok(client.get(f"/v2/jobs/{job['id']}")))["state"] not in ("queued", "running") and now)


def finished(client, reply):
    """The URL of the job that this reply started, once it is done."""
    job = ended(client, ok(reply, 202))
    assert job["state"] == "done", job
    return f"/v2/jobs/{job['id']}"


def data_of(reply):
    return ok(reply)["outputs"][0]["data"]


def refusal(reply, status=400):
    assert reply.headers["content-type"] == "application/json"
    (message,) = ok(reply, status).values()
    assert reply.json() == {"error": str(message)}
    return message
