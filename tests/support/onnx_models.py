"""Small ONNX models, written in the format's own text syntax."""

import numpy as np
import onnx

HEALTHY = "g (float[N,4] x) => (float[N,4] y) { a = Cos(x)  b = Relu(a)  y = Add(b, x) }"
REFUSED = "g (float[3,3] x) => (float y) { a = Cos(x)  [determinant] b = Det(a)  y = Relu(b) }"
ANTIALIASED = """g (float[1,1,16,16] x) => (float[1,1,5,5] y) <int64[4] sizes = {1,1,5,5}> {
    a = Cos(x)  [shrink] b = Resize<mode = "linear", antialias = 1>(a, , , sizes)  y = Tanh(b)
}"""
WEIGHTS = np.arange(16, dtype=np.float32).reshape(4, 4)


def parse(text):
    return onnx.parser.parse_model('<ir_version: 9, opset_import: ["" : 19]>\n' + text)


def save(path, text):
    onnx.save(parse(text), path)
    return path


def point_at(tensor, location):
    tensor.ClearField("raw_data")
    tensor.data_location = onnx.TensorProto.EXTERNAL
    tensor.external_data.add(key="location", value=str(location))
    return tensor


def with_external_data(location):
    """y = x @ WEIGHTS, whose bytes are to be in this file."""
    model = parse("g (float[N,4] x) => (float[N,4] y) { y = MatMul(x, w) }")
    model.graph.initializer.append(point_at(onnx.numpy_helper.from_array(WEIGHTS, "w"), location))
    return model
