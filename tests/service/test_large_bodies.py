"""A large body is read from the socket straight into one buffer, past the HTTP parser."""

import contextlib
import http.client
import json
import os
import socket
import ssl
from urllib.parse import urlsplit

import numpy as np
import pytest
import trustme
from server_process import Server, until
from serving import adder, local_server, place, refusal

from twinfer.runtime.workers import Arena, Call, Request, serialisation
from twinfer.runtime.workers.channel import Channel

COUNT = 200_003
REPLY_HEADERS = {"date", "content-type", "content-length", "inference-header-content-length"}
REPLY_HEADERS |= {"x-request-id", "x-content-type-options"}


@pytest.fixture(scope="module", params=["plain", "tls"])
def served(request, tmp_path_factory):
    """The server, and a function that connects to it."""
    folder, flags = tmp_path_factory.mktemp("large"), ["--device", "REF", "--max-body", "4MB"]
    place(adder(), folder / "models/m/1")
    if request.param == "tls":
        authority = trustme.CA()
        authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(folder / "server.pem")
        authority.configure_trust(context := ssl.create_default_context())
        flags += ["--tls-cert", str(folder / "server.pem")]

    def connect():
        connection = socket.create_connection(("127.0.0.1", urlsplit(server.url).port), timeout=120)
        return context.wrap_socket(connection, server_hostname="127.0.0.1") if request.param == "tls" else connection

    with Server(folder / "models", *flags) as server:
        yield server, connect


def encode(values, model="m", extra=""):
    """The head and the body of a request to add one to the values."""
    inputs = [{"name": "x", "datatype": "INT64", "shape": [len(values)]}]
    text = json.dumps({"inputs": inputs, "parameters": {"binary_data_output": True}}).encode()
    lengths = f"Content-Length: {len(text) + values.nbytes}\r\nInference-Header-Content-Length: {len(text)}\r\n"
    head = f"POST /v2/models/{model}/infer HTTP/1.1\r\nHost: localhost\r\n{lengths}{extra}\r\n"
    return head.encode(), text + values.tobytes()


def read_reply(stream):
    status = int(stream.readline().split()[1])
    headers = http.client.parse_headers(stream)
    body = stream.read(int(headers.get("content-length", 0)))
    return status, body[int(headers.get("inference-header-content-length", 0)) :]


def test_requests_of_any_size_follow_each_other_on_one_connection(served):
    """Each is sent before the one ahead is answered, so that no body may take a byte of the next request."""
    small = np.arange(5)
    sent = [np.arange(count) * count for count in (COUNT, 3, COUNT // 2, 17_000, 8_700, COUNT)]
    with served[1]() as connection, connection.makefile("rb") as stream:
        for large in sent:
            connection.sendall(b"".join([*encode(large), *encode(small)]))
            assert [read_reply(stream), read_reply(stream)] == [(200, (x + 1).tobytes()) for x in (large, small)]


def test_bodies_that_come_in_turns_stay_apart(served):
    sent = [np.arange(COUNT) * factor for factor in (3, 5)]
    requests = [b"".join(encode(values)) for values in sent]
    with served[1]() as first, served[1]() as second:
        for start in range(0, len(requests[0]), 50_001):
            for connection, request in zip((first, second), requests, strict=True):
                connection.sendall(request[start : start + 50_001])
        assert [read_reply(x.makefile("rb")) for x in (first, second)] == [(200, (x + 1).tobytes()) for x in sent]


def test_a_refused_body_leaves_the_connection_usable(served):
    values = np.arange(COUNT)
    with served[1]() as connection, connection.makefile("rb") as stream:
        for refused, status in ((encode(values, "absent"), 404), (encode(np.arange(3 * COUNT)), 413)):
            connection.sendall(b"".join(refused))
            assert read_reply(stream)[0] == status
        head, body = encode(values, extra="Expect: 100-continue\r\nConnection: close\r\n")
        connection.sendall(head)
        assert read_reply(stream) == (100, b"")
        connection.sendall(body)
        assert read_reply(stream) == (200, (values + 1).tobytes())


def test_a_body_that_is_refused_before_it_has_come_is_skipped_exactly(served):
    values = np.arange(COUNT)
    head, body = encode(values, extra="Origin: http://localhost:1\r\n")
    with served[1]() as connection, connection.makefile("rb") as stream:
        connection.sendall(head + body[:100])
        assert read_reply(stream)[0] == 403
        connection.sendall(b"".join([body[100:], *encode(values * 3)]))
        assert read_reply(stream) == (200, (values * 3 + 1).tobytes())


@pytest.mark.parametrize("count", [3, COUNT])
def test_a_reply_has_the_same_headers_however_it_is_written(served, count):
    """A small reply goes in one write, unless it is the connection's last."""
    with served[1]() as connection, connection.makefile("rb") as stream:
        for extra, expected in (("", set()), ("Connection: close\r\n", {"connection"})):
            connection.sendall(b"".join(encode(np.arange(count), extra=f"X-Request-Id: r{count}\r\n{extra}")))
            assert stream.readline() == b"HTTP/1.1 200 OK\r\n"
            headers = http.client.parse_headers(stream)
            assert set(headers) == REPLY_HEADERS | expected
            assert headers.get_all("x-request-id") == [f"r{count}"]
            assert stream.read(int(headers["content-length"])).endswith(np.arange(1, count + 1).tobytes())
        assert stream.read() == b""


def test_an_offer_to_upgrade_to_http_2_is_declined_and_loses_no_body(served):
    offer = "Connection: Upgrade, HTTP2-Settings\r\nUpgrade: h2c\r\nHTTP2-Settings: AAMAAABk\r\n"
    sent = [np.arange(count) * count for count in (3, 4, COUNT, 5)]
    with served[1]() as connection, connection.makefile("rb") as stream:
        connection.sendall(b"".join(part for values in sent[:2] for part in encode(values, extra=offer)))
        assert [read_reply(stream), read_reply(stream)] == [(200, (x + 1).tobytes()) for x in sent[:2]]
        for values in sent[2:]:
            head, body = encode(values, extra=f"Expect: 100-continue\r\n{offer}")
            connection.sendall(head)
            assert read_reply(stream) == (100, b"")
            connection.sendall(body)
            assert read_reply(stream) == (200, (values + 1).tobytes())


def test_behind_another_server_a_body_after_an_offer_to_upgrade_is_refused(tmp_path):
    with local_server(tmp_path) as client:
        assert "Upgrade header" in refusal(client.post("/v2/models/m/diff", json={}, headers={"upgrade": "h2c"}))
        assert client.get("/v2", headers={"upgrade": "h2c"}).status_code == 200


def test_a_body_that_is_cut_short_is_never_run(served):
    server, connect = served
    with contextlib.closing(connect()) as connection:
        connection.sendall(b"".join(encode(np.arange(COUNT)))[:-1])
    until(lambda: 499 in [line["status"] for line in server.logged("request")])


def test_a_block_of_the_arena_is_lent_again_only_when_nothing_refers_to_it():
    arena = Arena()
    body = arena.allocate(1000, aligned_at=13)
    tensor = np.frombuffer(body[13:], np.uint8)
    offset = arena.locate(tensor.data)
    assert offset % 64 == 0
    assert [arena.locate(x) for x in (body, memoryview(bytearray(64)), memoryview(bytes(64)))] == [None] * 3
    del body
    assert arena.locate(arena.allocate(1000, 13)[13:]) != offset
    del tensor
    assert arena.locate(arena.allocate(1000, 13)[13:]) == offset
    held = [arena.allocate(5 << 20) for _ in range(9)]
    assert (held[0] is not None, held[-1], arena.allocate(9 << 20)) == (True, None, None)


def test_a_worker_reads_a_tensor_in_the_arena_where_it_lies():
    arena, (ours, theirs) = Arena(), socket.socketpair()
    with (
        ours,
        theirs,
        contextlib.closing(Channel.connect(ours)) as sender,
        contextlib.closing(Channel.accept(theirs)) as receiver,
    ):
        sent = [np.arange(9000), np.frombuffer(arena.allocate(8 * 9000), int), -np.arange(9000)]
        sender.send(serialisation.pack_request(Request("run", 0, calls=[Call(sent, 0)]), arena), lend=True)
        sent[1][:] = 7
        request = serialisation.unpack_request(receiver.receive(), print, Arena(os.dup(arena.descriptor)))
        np.testing.assert_array_equal(request.calls[0].inputs, sent)
