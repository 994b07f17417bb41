"""One client of the soak: its kinds of request over HTTP and gRPC, and the checks of their answers."""

import random

import grpc
import httpx
import numpy as np
from grpc_calls import Stub, integers_of, request
from serving import adder, files_of, infer, tensor, upload

HANG_SECONDS = 300
WEIGHTS = np.random.default_rng(0).integers(-8, 8, (256, 256)).astype(np.float32)
"""The model `product` multiplies by these. Small whole numbers make its sums exact in any order."""


class KilledError(Exception):
    """The request was on a worker when that was killed, or its sequence was."""


def raise_if_killed(message):
    if "SIGKILL" in message:
        raise KilledError


def accepted(reply, status=200):
    if reply.status_code == 500:
        raise_if_killed(reply.text)
    assert reply.status_code == status, f"{reply.status_code} {reply.text[:200]}"
    return reply.json()


def _is_lost_sequence(message):
    return "not open" in message


class Client:
    """Version n of every adder adds n, so each answer can be checked whichever version gave it."""

    def __init__(self, server, number):
        self.http = httpx.Client(base_url=server.url, timeout=HANG_SECONDS, trust_env=False)
        self.grpc = Stub(server.grpc_address)
        self.rng = random.Random(number)
        self.number = number
        self.own_versions = 0
        self.swapped_versions = 1
        self.total = None

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.http.close()
        self.grpc.channel.close()

    def _draw_numbers(self):
        return [self.rng.randrange(2**62) for _ in range(self.rng.randint(1, 4))]

    def _draw_device(self):
        return self.rng.choice(["REF", "CPU", "CPU", "GPU"])

    def _add(self, name, device):
        data = self._draw_numbers()
        reply = accepted(infer(self.http, name, tensor(data), device=device))
        assert reply["outputs"][0]["data"] == [x + int(reply["model_version"]) for x in data], "a wrong answer"

    def plain(self):
        self._add(self.rng.choice(["plain", "batched"]), self._draw_device())

    def plain_grpc(self):
        data = self._draw_numbers()
        contents = self.rng.choice([data, {"int64_contents": data}])
        name = self.rng.choice(["plain", "batched", "swapping"])
        device = "REF" if name == "swapping" else self._draw_device()
        response = self.grpc.ModelInfer(request(name, contents, shape=[len(data)], device=device), HANG_SECONDS)
        assert integers_of(response) == [x + int(response.model_version) for x in data], "a wrong answer"

    def burst(self):
        """Make calls that run side by side on one device, among others whose callers leave or run out of time."""
        device = self.rng.choice(["CPU", "CPU", "GPU"])
        numbers = np.random.default_rng(self.rng.getrandbits(32))
        inputs = [numbers.integers(-8, 8, (self.rng.randint(1, 64), 256)).astype(np.float32) for _ in range(6)]
        asked = [request("product", x.tobytes(), "FP32", x.shape, device=device) for x in inputs]
        hurried = self.grpc.ModelInfer.future(asked[0], self.rng.uniform(0, 0.02))
        abandoned = self.grpc.ModelInfer.future(asked[0], HANG_SECONDS)
        calls = [self.grpc.ModelInfer.future(each, HANG_SECONDS) for each in asked]
        calls[0].exception()
        abandoned.cancel()
        checked = list(zip(inputs, calls, strict=True))
        if hurried.code() != grpc.StatusCode.DEADLINE_EXCEEDED:
            checked.append((inputs[0], hurried))
        for x, call in checked:
            answer = np.frombuffer(call.result().raw_output_contents[0], np.float32)
            assert np.array_equal(answer, (x @ WEIGHTS).ravel()), "a wrong answer"

    def stream(self):
        """Send a whole sequence down a stream without waiting, with a stateless call and a bad one among its steps."""
        values = [self.rng.randrange(1000) for _ in range(5)]
        shared = {"sequence_id": f"stream {self.number}", "device": self._draw_device()}
        steps = [
            request("running-sum", [value], **shared, sequence_start=n == 0, sequence_end=n == len(values) - 1)
            for n, value in enumerate(values)
        ]
        asked = [*steps[:2], request("plain", values), request("plain", [1], "FP64"), *steps[2:]]
        responses = list(self.grpc.ModelStreamInfer(iter(asked), HANG_SECONDS))
        assert "the model takes INT64" in responses.pop(3).error_message
        expected = [[total] for total in np.cumsum(values)]
        expected.insert(2, [value + 1 for value in values])
        errors = [response.error_message for response in responses if response.error_message]
        for response, wanted in zip(responses, expected, strict=True):
            assert response.error_message or integers_of(response.infer_response) == wanted, "a wrong answer"
        assert all("SIGKILL" in error or _is_lost_sequence(error) for error in errors), errors
        if errors:
            raise KilledError

    def swapping(self):
        self._add("swapping", "REF")

    def swap(self):
        if self.number:
            return self.swapping()
        self.swapped_versions += 1
        reply = accepted(
            self.http.post("/v2/models/swapping/versions", files=files_of(adder(self.swapped_versions))), 201
        )
        raise_if_killed(" ".join(reply["warnings"]))
        assert (reply["version"], reply["warnings"]) == (str(self.swapped_versions), [])
        return None

    def upload_or_delete(self):
        if self.own_versions == 3:
            self.own_versions = 0
            accepted(self.http.delete(f"/v2/models/own{self.number}"))
            accepted(self.http.get(f"/v2/models/own{self.number}"), 404)
        else:
            self.own_versions += 1
            upload(self.http, f"own{self.number}", adder(self.own_versions))
            self._add(f"own{self.number}", "REF")

    def sequence(self):
        """Take the next step of this client's long sequence, over either protocol."""
        before = self.total
        self.total = None
        value = self.rng.randrange(1000)
        step = {"sequence_id": self.number + 1, "sequence_start": before is None}
        try:
            if self.rng.random() < 0.5:
                (total,) = accepted(infer(self.http, "running-sum", tensor([value]), **step))["outputs"][0]["data"]
            else:
                (total,) = integers_of(self.grpc.ModelInfer(request("running-sum", [value], **step), HANG_SECONDS))
        except (AssertionError, grpc.RpcError) as error:
            if before is not None and _is_lost_sequence(str(error)):
                raise KilledError from None
            raise
        assert total == (before or 0) + value, "a wrong answer"
        self.total = total

    def refused(self):
        accepted(infer(self.http, "plain", tensor([2**63])), 400)

    def diff(self):
        reply = accepted(self.http.post("/v2/models/plain/diff", json={"devices": ["CPU"]}))
        if any(result["signal"] == "SIGKILL" for result in reply["results"]):
            raise KilledError
        assert reply["verdict"] == "match", reply

    def send_one(self):
        """Send a request of a random kind, and return the kind and how it went."""
        mix = {
            self.plain: 420,
            self.plain_grpc: 340,
            self.swapping: 100,
            self.sequence: 60,
            self.refused: 25,
            self.burst: 20,
            self.stream: 20,
            self.upload_or_delete: 8,
            self.swap: 4,
            self.diff: 3,
        }
        (send,) = self.rng.choices(list(mix), list(mix.values()))
        try:
            send()
        except KilledError:
            return send.__name__, "killed"
        except (AssertionError, httpx.HTTPError, grpc.RpcError) as error:
            if isinstance(error, grpc.RpcError) and "SIGKILL" in error.details():
                return send.__name__, "killed"
            print(f"{send.__name__}: {error!r}", flush=True)
            return send.__name__, "bad"
        return send.__name__, "good"
