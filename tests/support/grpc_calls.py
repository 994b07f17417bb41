"""A gRPC client of the server that needs only grpcio."""

import grpc
import numpy as np

from twinfer.service.grpc.protocol import HEALTH, INFERENCE, find_message_class

InferRequest = find_message_class("inference.ModelInferRequest")
_CHOICES = {bool: "bool_param", int: "int64_param", str: "string_param", bytes: "bytes_param"}


class Stub:
    """Each of the server's methods is an attribute. A request may be a message, its fields in a dict, or bytes."""

    def __init__(self, address, credentials=None):
        options = [("grpc.max_receive_message_length", -1), ("grpc.enable_http_proxy", 0)]
        options.append(("grpc.use_local_subchannel_pool", 1))
        if credentials:
            self.channel = grpc.secure_channel(address, credentials, options)
        else:
            self.channel = grpc.insecure_channel(address, options)
        for method in (*INFERENCE.methods, *HEALTH.methods):
            kind = self.channel.stream_stream if method.server_streaming else self.channel.unary_unary
            parse = find_message_class(method.output_type.full_name).FromString
            path = f"/{method.containing_service.full_name}/{method.name}"
            setattr(self, method.name, kind(path, _serializer(find_message_class(method.input_type.full_name)), parse))

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.channel.close()


def _serializer(kind):
    def serialize(request):
        if isinstance(request, bytes):
            return request
        return (kind(**request) if isinstance(request, dict) else request).SerializeToString()

    return serialize


def parameters_of(values):
    return {key: {_CHOICES[type(value)]: value} for key, value in values.items()}


def request(name, data, datatype="INT64", shape=None, id="", **parameters):
    """Return a request for the input `x`. Its data are typed contents in a dict, raw bytes, or a list of INT64."""
    tensor = {"name": "x", "datatype": datatype, "shape": [len(data)] if shape is None else shape}
    fields = {"model_name": name, "id": id, "parameters": parameters_of(parameters)}
    if isinstance(data, dict):
        return InferRequest(**fields, inputs=[tensor | {"contents": data}])
    raw = data if isinstance(data, bytes) else np.array(data, np.int64).tobytes()
    return InferRequest(**fields, inputs=[tensor], raw_input_contents=[raw])


def integers_of(response):
    return np.frombuffer(response.raw_output_contents[0], np.int64).tolist()


def refused(status, method, *arguments, **options):
    """Return the message of a call that must fail with this status."""
    try:
        response = method(*arguments, **options)
    except grpc.RpcError as error:
        failure = error
    else:
        raise AssertionError(f"the call was answered: {response}")
    assert failure.code() == status, failure
    return failure.details()
