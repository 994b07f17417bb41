"""The real command, with real workers, sockets and signals."""

import http.server
import json
import resource
import socket
import ssl
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import httpx
import psutil
import pytest
import trustme
from server_process import TWINFER, Server, until
from serving import adder, data_of, files_of, infer, ok, place, refusal, tensor, upload

from twinfer.service import healthcheck

REF = ("--device", "REF")


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def queue_length(server):
    lines = server.client.get("/metrics").text.splitlines()
    return sum(float(line.split()[-1]) for line in lines if line.startswith("twinfer_queue_length"))


def half_sent(server, request, withheld):
    """A connection on which all of a request but its last bytes has been sent."""
    body, address = request.read(), urlsplit(server.url)
    head = [f"POST {request.url.path} HTTP/1.1", *(f"{name}: {value}" for name, value in request.headers.items())]
    connection = socket.create_connection((address.hostname, address.port))
    connection.sendall("\r\n".join([*head, "", ""]).encode() + body[: len(body) - withheld])
    return connection


def waiting_adder(server):
    """Its calls wait until there are two."""
    delay = {"max_queue_delay_microseconds": 60_000_000}
    upload(server.client, "m", adder(), max_batch_size=2, dynamic_batching=delay)
    return server.client.build_request("POST", "/v2/models/m/infer", json={"inputs": [tensor([1])]})


def test_a_client_that_leaves_loses_its_place_and_sigterm_drains_the_rest(models, monkeypatch):
    with Server(models, *REF) as server, ThreadPoolExecutor() as pool:
        monkeypatch.setenv("TWINFER_PORT", str(urlsplit(server.url).port))
        request = waiting_adder(server)
        assert healthcheck.is_ready()
        with half_sent(server, request, 0):
            until(lambda: queue_length(server) == 1)
        until(lambda: queue_length(server) == 0)
        assert data_of(infer(server.client, "m", tensor([1, 2]))) == [2, 3]
        workers = server.workers()

        with half_sent(server, request, 1) as last:
            first = pool.submit(server.client.send, request)
            until(lambda: queue_length(server) == 1)
            server.process.terminate()
            until(lambda: not healthcheck.is_ready())
            last.sendall(request.read()[-1:])
            assert last.recv(1000).startswith(b"HTTP/1.1 200")
        assert data_of(first.result()) == [2]
        assert server.process.wait() == 0
        assert workers
        assert all(map(is_gone, workers))
        (left,) = (line for line in server.logged("request") if line["status"] == 499)
        assert left["request_id"]


def test_kills_cost_only_what_was_in_flight(models):
    with Server(models, *REF) as server:
        upload(server.client, "m", adder())
        assert data_of(infer(server.client, "m", tensor([1]))) == [2]
        (worker,) = server.workers()
        worker.kill()
        until(lambda: is_gone(worker))
        assert data_of(infer(server.client, "m", tensor([2]))) == [3]

        (worker,) = server.workers()
        request = server.client.build_request("POST", "/v2/models/m/versions", files=files_of(adder(5)))
        with half_sent(server, request, 1 + len(request.read()) // 2):
            until(lambda: list(models.glob(".staging/*/*/*")))
            server.process.kill()
        until(lambda: is_gone(worker))
    with Server(models, *REF) as server:
        assert ok(server.client.get("/v2/models/m"))["versions"] == ["1"]
        assert not list(models.glob(".staging/*"))


def test_a_full_disk_refuses_the_upload_and_the_folder_is_polled(models):
    with Server(models, *REF, "--poll-interval", "0.05") as server:
        upload(server.client, "m", adder())
        psutil.Process(server.process.pid).rlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
        large = files_of(adder(list(range(100_000))))
        assert "too large" in refusal(server.client.post("/v2/models/m/versions", files=large), 507)
        assert not list(models.glob(".staging/*"))
        place(adder(5), models / "m/2")
        until(lambda: ok(server.client.get("/v2/models/m"))["version"] == "2")


def test_tls_with_client_certificates_and_traces(models, tmp_path):
    authority, traces = trustme.CA(), []
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(tmp_path / "server.pem")

    class Collector(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            traces.append(self.rfile.read(int(self.headers["Content-Length"])))
            self.send_response(200)
            self.end_headers()

    collector = http.server.HTTPServer(("127.0.0.1", 0), Collector)
    threading.Thread(target=collector.serve_forever, daemon=True).start()
    flags = ["--tls-cert", str(tmp_path / "server.pem"), "--tls-client-ca", str(tmp_path / "ca.pem")]
    environment = {"TWINFER_OTLP_ENDPOINT": f"http://127.0.0.1:{collector.server_port}", "no_proxy": "*"}
    with collector, Server(models, *flags, environment=environment) as server:
        authority.configure_trust(context := ssl.create_default_context())
        with pytest.raises(httpx.TransportError):
            httpx.get(f"{server.url}/v2", verify=context, trust_env=False)
        authority.issue_cert("client").configure_cert(context)
        parent = {"traceparent": f"00-{'ab' * 16}-{'cd' * 8}-01"}
        assert ok(httpx.get(f"{server.url}/v2", headers=parent, verify=context, trust_env=False))["name"] == "twinfer"
        assert httpx.post(f"{server.url}/v2/models/m/infer", verify=context, trust_env=False).status_code == 404
        server.process.terminate()
        server.process.wait()
        collector.shutdown()
    assert b"GET /v2" in b"".join(traces)
    assert b"POST /v2/models/{name}/infer" in b"".join(traces)
    assert b"\xab" * 16 in b"".join(traces)


def test_a_bad_option_is_one_line():
    ran = subprocess.run([TWINFER, "serve", "--max-body", "lots"], capture_output=True, text=True, check=False)
    assert (ran.returncode, ran.stderr.count("\n")) == (2, 1)
    assert "--max-body" in ran.stderr


def test_every_reference_in_the_openapi_document_resolves(client):
    document = ok(client.get("/openapi.json"))
    references = {text.split('"')[0] for text in json.dumps(document).split("#/components/schemas/")[1:]}
    assert (
        {"UINT64Tensor", "COMPLEX64Tensor", "InferParameters"} <= references <= set(document["components"]["schemas"])
    )
