"""gRPC's keys, TLS, deadlines and drain, on the real server."""

import queue
import socket
import subprocess

import grpc
import pytest
import trustme
from grpc import StatusCode
from grpc_calls import Stub, integers_of, refused, request
from server_process import TWINFER, Server, until
from serving import adder, upload

FLAGS = ("--device", "REF", "--grpc-port", "0")


def upload_waiting_adder(server, name="m"):
    """Upload a model whose calls wait until there are two."""
    delay = {"max_queue_delay_microseconds": 60_000_000}
    upload(server.client, name, adder(), max_batch_size=2, dynamic_batching=delay)


def count_waiting(server):
    lines = server.client.get("/metrics").text.splitlines()
    return sum(float(line.split()[-1]) for line in lines if line.startswith("twinfer_queue_length"))


def test_keys_and_tls_with_client_certificates(models, tmp_path):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(tmp_path / "server.pem")
    flags = ["--tls-cert", str(tmp_path / "server.pem"), "--tls-client-ca", str(tmp_path / "ca.pem")]
    ours = authority.issue_cert("client")
    trust = authority.cert_pem.bytes()
    credentials = grpc.ssl_channel_credentials(trust, ours.private_key_pem.bytes(), ours.cert_chain_pems[0].bytes())
    with Server(models, *FLAGS, *flags, "--api-key", "user", "--admin-key", "admin", "--examples") as server:
        with Stub(server.grpc_address, credentials) as stub:
            until(lambda: stub.ServerReady({}).ready)
            assert (stub.ServerLive({}).live, stub.Check({}).status) == (True, 1)
            open_to_all = {"channel", "ServerLive", "ServerReady", "Check", "ModelStreamInfer"}
            for name in vars(stub).keys() - open_to_all:
                assert "needs an API key" in refused(StatusCode.UNAUTHENTICATED, getattr(stub, name), {})
            wrong, user, admin = [("x-api-key", "no")], [("x-api-key", "user")], [("authorization", "Bearer admin")]
            stream = stub.ModelStreamInfer(iter([request("running-sum", [1])]), metadata=wrong)
            assert "wrong" in refused(StatusCode.UNAUTHENTICATED, list, stream)
            assert integers_of(stub.ModelInfer(request("running-sum", [3]), metadata=user)) == [3]
            for change in (stub.RepositoryModelUnload, stub.RepositoryModelLoad):
                assert "admin" in refused(StatusCode.PERMISSION_DENIED, change, {"model_name": "shift"}, metadata=user)
                assert change({"model_name": "shift"}, metadata=admin).model_name == "shift"
        for lacking in (None, grpc.ssl_channel_credentials(trust)):
            with Stub(server.grpc_address, lacking) as stub:
                refused(StatusCode.UNAVAILABLE, stub.ServerLive, {})


def test_a_call_ends_with_its_deadline_or_its_caller_and_a_dead_worker_is_replaced(models):
    with Server(models, *FLAGS, "--max-queue", "1") as server, Stub(server.grpc_address) as stub:
        upload_waiting_adder(server)
        refused(StatusCode.DEADLINE_EXCEEDED, stub.ModelInfer, request("m", [1]), timeout=0.3)
        own = request("m", [1], timeout=1000)
        assert "1000 µs" in refused(StatusCode.DEADLINE_EXCEEDED, stub.ModelInfer, own, timeout=100)
        for start in (stub.ModelInfer.future, lambda asked: stub.ModelStreamInfer(iter([asked]))):
            until(lambda: count_waiting(server) == 0)
            call = start(request("m", [1]))
            until(lambda: count_waiting(server) == 1)
            assert "already wait" in refused(StatusCode.RESOURCE_EXHAUSTED, stub.ModelInfer, request("m", [1]))
            call.cancel()
        until(lambda: count_waiting(server) == 0)
        assert [line["status"] for line in server.logged("request")].count("CANCELLED") == 2

        assert integers_of(stub.ModelInfer(request("m", [1, 2]))) == [2, 3]
        (worker,) = server.workers()
        worker.kill()
        until(lambda: not worker.is_running() or worker.status() == "zombie")
        assert integers_of(stub.ModelInfer(request("m", [3, 4]))) == [4, 5]
        assert not server.logged("a request failed")


def test_sigterm_drains_calls_and_streams(models):
    with Server(models, *FLAGS, "--drain-timeout", "4") as server, Stub(server.grpc_address) as stub:
        delay = {"max_queue_delay_microseconds": 2_000_000}
        upload(server.client, "soon", adder(), max_batch_size=4, dynamic_batching=delay)
        upload_waiting_adder(server, "never")
        assert integers_of(stub.ModelInfer(request("soon", [0] * 4))) == [1] * 4
        requests = queue.Queue()
        requests.put(request("soon", [2]))
        stream = stub.ModelStreamInfer(iter(requests.get, None))
        soon, never = (stub.ModelInfer.future(request(name, [1])) for name in ("soon", "never"))
        until(lambda: count_waiting(server) == 3 or soon.done())
        server.process.terminate()
        assert (integers_of(soon.result()), integers_of(next(stream).infer_response)) == ([2], [3])
        assert "were not run" in refused(StatusCode.UNAVAILABLE, next, stream)
        refused(StatusCode.UNAVAILABLE, stub.ServerLive, {})
        assert "--drain-timeout" in refused(StatusCode.UNAVAILABLE, never.result)
        assert dict(never.trailing_metadata())["x-request-id"]
        requests.put(None)
        assert server.process.wait() == 0


@pytest.mark.parametrize("is_http_port", [False, True])
def test_a_port_that_is_taken_is_an_error(models, is_http_port):
    with socket.create_server(("127.0.0.1", 0), reuse_port=True) as taken:
        port = str(taken.getsockname()[1])
        command = [TWINFER, "serve", "--models", models, "--port", port if is_http_port else "0", "--grpc-port", port]
        ran = subprocess.run(command, capture_output=True, text=True, check=False, timeout=120)
    assert ran.returncode == 2
    assert ("each needs its own" if is_http_port else f"gRPC on 127.0.0.1, port {port}") in ran.stderr
    assert "Traceback" not in ran.stderr
